# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. A U-Net with a pixel loss
#
# We have pairs, so why not treat translation as regression? **What does a network generate when we
# train it to be close to the real frame at every pixel?**
#
# **Assumes:** convolutions and gradient descent. The notebook runs on its own.
#
# **Takes:** 20 minutes to read, and 40 seconds to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import copy

import torch

from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.losses.pixel import PixelLoss, compute_l1_loss
from sim2real_lib.models.unet import UNet
from sim2real_lib.reporting.charts import plot_loss_curves
from sim2real_lib.reporting.lesson import show, show_selection, show_source, show_translations
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipes.paired import build_unet_recipe
from sim2real_lib.training.step import train_step

experiment = Experiment(profile, data, seed, out)

# %% [markdown]
# ## What are the components?
#
# Each method has a *recipe*: a translator, an objective, and optimizers. The *translator* is the
# network that maps a synthetic frame to the real domain. For one batch, the *objective* yields an
# optimizer's name and its loss terms for each update, in order. Here there is one optimizer, the
# translator's.

# %%
show_source(build_unet_recipe)
recipe = experiment.recipe("unet")
f"{sum(parameter.numel() for parameter in recipe.translator.parameters()):,} parameters"

# %% [markdown]
# ## How can a network use a wide context, and still keep fine lines?
#
# To recognise a grey patch as sky, a network needs a large *receptive field*: the area of the input
# on which one output depends. An *encoder* gets one cheaply, by downsampling four times to a small
# feature map, the *bottleneck*. A *decoder* then upsamples again. But downsampling loses the
# positions of edges. So the U-Net (Ronneberger, Fischer and Brox, 2015) passes each level's
# features from encoder to decoder, through *skip connections*.

# %%
show_source(UNet.translate)

# %% [markdown]
# Follow a batch through the encoder. The shapes are (batch, channels, height, width): at each level
# the feature map has a quarter of the positions and twice the channels.

# %%
x, y = PairedLoader(experiment.frames["train"], batch_size=2, seed=seed)[0]
features = x
for block in recipe.translator.down:
    features = block(features)
    print(tuple(features.shape))
    features = torch.nn.functional.max_pool2d(features, 2)

# %% [markdown]
# ## Why does a pixel loss erase what it cannot locate?
#
# With synthetic frame $x$, real frame $y$ and translator $G$, we minimise the mean over all $N$
# pixel values:
#
# $$\mathcal{L}_1 = \frac{1}{N} \sum_{i=1}^{N} |G(x)_i - y_i|$$

# %%
show_source(compute_l1_loss, PixelLoss)

# %% [markdown]
# By hand: take five pixels of bright sky, with a dark pole in the middle. A pole predicted one
# pixel to the side is wrong twice, and costs $2/5$. No pole at all is wrong once, and costs $1/5$.

# %%
pole = torch.tensor([1.0, 1.0, 0.0, 1.0, 1.0])
predictions = {"shifted": pole.roll(1), "erased": torch.ones(5)}
{name: compute_l1_loss(y_hat, pole) for name, y_hat in predictions.items()}

# %% [markdown]
# Our pairs are misaligned by about that much, so this loss rewards erasing thin structures.
#
# ## What is one training step?
#
# Compute the loss, backpropagate it, step the optimizer, and compute the loss again. We use a copy,
# so that the recipe itself stays untrained.

# %%
recipe_copy = copy.deepcopy(recipe)
optimizer_name, losses_before = next(recipe_copy.objective(x, y))
losses_before["l1"].backward()
recipe_copy.optimizers[optimizer_name].step()
_, losses_after = next(recipe_copy.objective(x, y))
{"before": losses_before["l1"].item(), "after": losses_after["l1"].item()}

# %% [markdown]
# `fit` repeats just that, for any objective and any number of optimizers:

# %%
show_source(train_step)

# %% [markdown]
# ## What does it learn?
#
# `fit` also validates, keeps the best checkpoint, and saves its state, so you can interrupt the
# next cell and run it again. If you change the recipe first, for example with
# `recipe.optimizers["translator"].param_groups[0]["lr"] = 1e-4`, it archives the old run and
# trains a new one. Later notebooks then compare with yours. To go back, run `recipe =
# experiment.recipe("unet")`, and the next cell again.

# %%
run = experiment.fit(recipe)
show_selection(run)
show(plot_loss_curves(run.history), "The U-Net's training loss against the step.")

# %%
unet = run.translator(like=recipe.translator)
show_translations(experiment, {"unet": unet})

# %% [markdown]
# Check the broad colours first: sky, road, shade. Then check the thin structures that the pole
# example puts at risk: leaves, lane marks, window frames, and the grain of the asphalt.

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make report` runs this file, so keep your
# cells in a copy, such as `my_copy.py`. What you train here goes to `trials/` in the output
# directory, so the runs of the article stay as they are.
#
# **Exercise 1.** A pixel is dark in 40% of the real frames that match an input, and bright in the
# others. What does L1 make of it? And the squared error?
#
# <details><summary>Answer</summary>
#
# ```python
# targets, predictions = torch.tensor([0.0, 0, 1, 1, 1]), torch.linspace(0, 1, 11)
# errors = predictions[:, None] - targets
# predictions[errors.abs().mean(1).argmin()], predictions[errors.square().mean(1).argmin()]
# ```
#
# L1 is minimal at the median, so it predicts a bright pixel, as if the dark case did not exist. The
# squared error is minimal at the mean, a grey that occurs in no real frame. Neither produces
# texture.
#
# </details>
#
# **Exercise 2.** Train the same U-Net on the squared error. Does that bring the texture back?
#
# <details><summary>Answer</summary>
#
# ```python
# from sim2real_lib.reporting.lesson import show_scores, try_out
#
#
# class SquaredLoss(PixelLoss):
#     def __call__(self, x, y):
#         yield "translator", {"squared": (self.translator(x) - y).square().mean()}
#
#
# variant = experiment.recipe("unet")
# variant.objective = SquaredLoss(variant.translator)
# translators = {"L1": unet, "Squared": try_out(experiment, variant, "squared")}
# show_translations(experiment, translators)
# show_scores(experiment, translators)
# ```
#
# It should not. The mean over all the positions where a leaf might be is as smooth as the median.
# Any loss that compares pixel by pixel rewards an average.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - A U-Net gets context from its bottleneck, and keeps edges through its skip connections.
# - With a pixel loss, a network generates what it can predict, and averages the rest.
# - Training is one loop. A method only defines each optimizer's loss terms.
#
# **Next.** Can a loss ask "could this be a photograph?" instead? Notebook 3 learns one.
