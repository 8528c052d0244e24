# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 4. Attention at the bottleneck
#
# A convolution uses only its neighbourhood, but a camera's exposure depends on the whole frame.
# **Does it help if every part of the image can attend to every other part?**
#
# We go back to notebook 2's L1 loss and change only the network.
#
# **Assumes:** notebook 2, and matrix products. If its run is missing, a cell here trains it.
#
# **Takes:** 15 minutes to read, and 45 seconds to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import copy
import math

import torch

from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.models.transformer import Attention, TransformerUNet, build_encoder_block
from sim2real_lib.reporting.charts import plot_loss_curves
from sim2real_lib.reporting.figures import plot_image_tiles
from sim2real_lib.reporting.lesson import show, show_selection, show_source, show_translations
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipes.paired import build_transformer_recipe
from sim2real_lib.training.step import train_step

experiment = Experiment(profile, data, seed, out)

# %%
show_source(build_transformer_recipe)
recipe = experiment.recipe("transformer")

# %% [markdown]
# ## What does attention compute?
#
# In *self-attention*, each position of the feature map becomes a *token*, with a query, a key and a
# value of dimension $d$. Stack them as the rows of $Q$, $K$ and $V$. A token's output is a mean of
# all the values, weighted by how well its query matches each key (Vaswani et al., 2017):
#
# $$\operatorname{Attention}(Q, K, V)
#   = \operatorname{softmax}\left(\frac{QK^\top}{\sqrt d}\right)V$$
#
# By hand, with three tokens: two of sky and one of road. The value is brightness, and the road's
# query matches the sky's key.

# %%
keys = torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]])  # sky, sky, road
values = torch.tensor([[0.9], [0.7], [0.2]])
query = torch.tensor([[6.0, 0.0]])
weights = (query @ keys.T / 2**0.5).softmax(-1)
library_output = torch.nn.functional.scaled_dot_product_attention(query, keys, values)
{"weights": weights, "by hand": weights @ values, "by the library": library_output}

# %% [markdown]
# The road's token receives the sky's brightness, about 0.8, however far away the sky is. A block
# does this four times in parallel, each with its own queries, keys and values. Each is a *head*.
#
# ## Where does it go?
#
# Every token attends to every other, so the cost grows with the square of their number. At the
# bottleneck a token stands for 16x16 pixels, which makes attention 65,536 times cheaper than it
# would be between pixels.

# %%
show_source(Attention, build_encoder_block, TransformerUNet)

# %% [markdown]
# ## Is the comparison fair?
#
# If the new model were also larger, we could not tell which change had helped. So we give the
# convolutions fewer channels, to offset the attention's parameters.

# %%
models = {"unet": experiment.recipe("unet").translator, "transformer": recipe.translator}
{name: sum(tensor.numel() for tensor in model.parameters()) for name, model in models.items()}

# %% [markdown]
# The objective is notebook 2's, so a step is the same too. Here are three on one batch, on a copy.

# %%
recipe_copy = copy.deepcopy(recipe)
batch = PairedLoader(experiment.frames["train"], batch_size=2, seed=seed)[0]
[train_step(recipe_copy, batch)["translator.l1"].item() for _ in range(3)]

# %% [markdown]
# ## What does it learn?

# %%
run = experiment.fit(recipe)
show_selection(run)
show(plot_loss_curves(run.history), "The transformer's training loss against the step.")

# %%
transformer = run.translator(like=recipe.translator)
unet = experiment.ensure_run("unet").translator()
show_translations(experiment, {"unet": unet, "transformer": transformer})

# %% [markdown]
# Look for differences in overall brightness and colour, where a view of the whole frame could help.
# Then look at the leaves. A profile that trains on crops shows attention only part of a frame, and
# so gives it less to work with. And the U-Net's bottleneck already has a receptive field of 140
# pixels, which is most of a small frame.
#
# ## What does it attend to?
#
# A forward hook captures the input tokens of the first block, from which we compute its attention
# weights: the softmax of the equation above, averaged over the four heads.

# %%
val, captured = experiment.frames["val"], []
x = to_float(val.synthetic[val.select_example_indices(1)])
blocks = transformer.cpu().bottleneck[-1].blocks
with torch.no_grad(), blocks.register_forward_pre_hook(lambda _, inputs: captured.extend(inputs)):
    transformer(x)
    tokens = blocks[0].norm1(captured[0])
    _, weights = blocks[0].self_attn(tokens, tokens, tokens)

rows, columns = (math.ceil(length / 16) for length in x.shape[2:])
weights = weights.view(rows, columns, rows, columns)
points = {"High": (0, columns // 2), "Middle": (rows // 2, 1), "Low": (rows - 1, columns // 2)}
maps = [weights[point] / weights[point].max() for point in points.values()]
maps = [grid.kron(torch.ones(16, 16))[: x.shape[2], : x.shape[3]] for grid in maps]
figure = plot_image_tiles([x[0]] * 3 + maps, [*points], columns=3)
for ax, (row, column) in zip(figure.axes, [*points.values()] * 2, strict=True):
    ax.plot(16 * column + 7.5, 16 * row + 7.5, "o", c="#00E0A0", mfc="none", ms=12, mew=2.5)
show(figure, "Three points of a frame, and the attention from each.", "attention")

# %% [markdown]
# Brighter tokens get more weight, and each map is normalised by its maximum. One 3x3 convolution
# could only have used the positions around the ring.

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make report` runs this file, so keep your
# cells in a copy, such as `my_copy.py`. What you train here goes to `trials/` in the output
# directory, so the runs of the article stay as they are.
#
# **Exercise 1.** Does the trained model use its attention? Remove the two blocks, without
# training again, and compare.
#
# <details><summary>Answer</summary>
#
# ```python
# from sim2real_lib.reporting.lesson import show_scores
#
# ablated = copy.deepcopy(transformer)
# ablated.bottleneck[-1].blocks = torch.nn.Identity()
# translators = {"With attention": transformer, "Without": ablated}
# show_translations(experiment, translators)
# show_scores(experiment, translators)
# ```
#
# Each block adds to its input, so the rest still runs. What changes is what attention contributed.
# If that is little, the skip connections carry nearly everything past the bottleneck.
#
# </details>
#
# **Exercise 2.** Train on whole frames instead of crops, for half the steps. Attention now covers
# the sky and the road together. Does that make the leaves sharp?
#
# <details><summary>Answer</summary>
#
# ```python
# from sim2real_lib.reporting.lesson import try_out
#
# variant = experiment.recipe("transformer")
# variant.schedule = variant.schedule.model_copy(update={"crop": "none"})
# uncropped = try_out(experiment, variant, "whole-frames", steps=400)
# show_translations(experiment, {"On crops": transformer, "On whole frames": uncropped})
# ```
#
# Not on new scenes. The input does not say where each real leaf is, and the best prediction under
# L1 is then the median over all the positions where it might be. Only another loss changes that
# optimum.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - Self-attention lets any token use any other, and it is affordable where the tokens are few.
# - A fair comparison holds the parameters, the loss and the batches fixed.
# - A better network only comes closer to the optimum of its loss.
#
# **Next.** All three models started from random weights, and needed pairs. Can we drop both? See
# notebook 5.
