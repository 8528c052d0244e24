# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 8. A translator for real time
#
# The small models blur or add periodic artefacts, and SD-Turbo needs a large GPU. **What would a
# simulator team really deploy?** We want a model that runs on a laptop, moves nothing, and still
# beats the colour filter. We build it from what each stage taught us, and then measure what each
# component contributes.
#
# **Assumes:** notebooks 1 to 3, and the metrics of notebook 6.
#
# **Takes:** 25 minutes to read, and 8 minutes to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import copy
from functools import partial

import torch

from sim2real_lib.data.loaders import UnpairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.losses.realtime import RealtimeObjective, compute_chamfer_distance
from sim2real_lib.metrics.cost import measure_inference_cost
from sim2real_lib.models.discriminators import FeatureDiscriminator
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.reporting.charts import plot_loss_curves
from sim2real_lib.reporting.figures import image_grid
from sim2real_lib.reporting.lesson import show, show_scores, show_source, show_translations, try_out
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipes.realtime import build_realtime_recipe
from sim2real_lib.training.step import train_step

experiment = Experiment(profile, data, seed, out)

# %%
show_source(build_realtime_recipe)
recipe = experiment.recipe("realtime")

# %% [markdown]
# ## Why generate the whole frame again?
#
# Stages 1 to 3 spent their steps on learning to copy the street. Here the colour curves $f$ of
# notebook 1 do the copying, and a small U-Net $r$ predicts a *residual*, which is added to their
# output and bounded by $b$:
#
# $$G(x) = f(x) + b \,\tanh\, r(x)$$
#
# Its last layer starts at zero, so the untrained model is the colour filter.

# %%
show_source(Realtime.translate, Realtime.predict_residual)

# %% [markdown]
# ## Can a loss use the counterpart, and tolerate its misalignment?
#
# L1 compares a pixel with the one at the same position. Instead we pass both frames through a
# feature extractor, and compare each generated feature vector $a_i$ with its nearest neighbour
# among the real ones $b_j$, by cosine similarity. The second term does the same from real to
# generated. Without it, the generator could repeat one easy patch everywhere. This symmetric
# nearest-neighbour loss is a *Chamfer distance*, and its weight in the code is `nearest`.
#
# $$\mathcal{L}_\text{Chamfer} = 1 - \tfrac12 \operatorname{mean}_i \,\max_j\, \cos(a_i, b_j)
#   - \tfrac12 \operatorname{mean}_j \,\max_i\, \cos(a_i, b_j)$$

# %%
show_source(compute_chamfer_distance)

# %% [markdown]
# By hand, with the pole of notebook 2: five feature vectors, each either sky or pole. A shifted
# pole costs nothing. With no pole, one real vector in five has no match, which costs
# $\frac12 \cdot \frac15$. Unlike L1, this loss prefers the shifted pole.

# %%
pole = torch.tensor([[1.0, 1, 0, 1, 1], [0, 0, 1, 0, 0]]).view(1, 2, 1, 5)
predictions = {"shifted": pole.roll(1, dims=-1), "erased": pole[..., :1].expand_as(pole)}
{name: compute_chamfer_distance(features, pole) for name, features in predictions.items()}

# %% [markdown]
# ## Which loss produces texture?
#
# An adversarial loss, as in stage 2, with a discriminator on a feature extractor, as in stage 4.
# With pairs, it gets the same crop of a frame and its counterpart. It then cannot classify by
# content, such as real streets having more trees, and has to use style. A last term, with weight
# `anchor`, is an L1 penalty on the residual, so that the network changes only what lowers the other
# losses.

# %%
show_source(FeatureDiscriminator.extract_features, RealtimeObjective)

# %% [markdown]
# One step, on a copy. The residual is still zero, and so is its penalty. A discriminator at chance
# has a loss of $\ln 2 = 0.69$ on real frames, and the same on generated ones.

# %%
batch = recipe.loader(experiment.frames["train"], batch_size=2, seed=seed)[0]
losses = train_step(copy.deepcopy(recipe), batch)
{name: round(loss.item(), 2) for name, loss in losses.items()}

# %% [markdown]
# ## What does it learn?
#
# We keep the last checkpoint, so no metric influences this model.

# %%
run = experiment.fit(recipe)
trained = run.translator(like=recipe.translator)
show(plot_loss_curves(run.history), "The loss terms of both networks against the step.")

# %%
val, trained = experiment.frames["val"], trained.cpu()
indices = val.select_example_indices()
x = to_float(val.synthetic[indices])
residual = trained.predict_residual(x)
columns = {"Colour curves": trained.curves(x), "Residual": (0.5 + residual).clamp(0, 1)}
figure = image_grid(columns | {"Their sum": trained(x), "Real": val.real[indices]})
show(figure, "Three frames after the colour curves, the residual, their sum, and real frames.")

# %% [markdown]
# Grey means a residual of zero. See where the network shifts the colour of a broad area, and where
# it adds grain. And what does one frame of 256x384 cost? At that size, SD-Turbo takes about 1,700
# GFLOP.

# %%
frame = torch.zeros(1, 3, 256, 384, dtype=torch.uint8)
cost = measure_inference_cost(trained, frame, experiment.device)
{name: round(value, 1) for name, value in cost.items()}

# %% [markdown]
# ## What does each component contribute?
#
# An *ablation* trains again with one component removed. We run one for each, for at most 800 steps,
# and score on val. Each is a single run, so treat a small difference as noise. Whatever your seed,
# these use the profile's first, so that they are trained only once.

# %%
first_seed = experiment.copy_for_seeds(())[0]
zeroed_weights = {
    "All components": None,
    "No adversarial loss": "adversarial",
    "No Chamfer distance": "nearest",
    "No residual penalty": "anchor",
}
variants = {"Curves alone": recipe.translator.deployed()}
for title, weight_name in zeroed_weights.items():
    variant = first_seed.recipe("realtime")
    if weight_name:
        setattr(variant.objective, weight_name, 0)
    trial_name = f"realtime-without-{weight_name}".lower()
    variants[title] = try_out(first_seed, variant, trial_name, steps=800)
if val.paired:
    variant = first_seed.recipe("realtime")
    variant.loader = partial(UnpairedLoader, **variant.loader.keywords)
    variants["No pairs"] = try_out(first_seed, variant, "realtime-without-pairs", steps=800)
show_scores(experiment, variants)

# %%
titles = "No adversarial loss", "No residual penalty"
show_translations(experiment, {title: variants[title] for title in titles})

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make studies` runs this file, so keep your
# cells in a copy, such as `my_copy.py`. What you train here goes to `trials/` in the output
# directory, so the runs of the article stay as they are.
#
# **Exercise 1.** Does the texture that it adds move with the street? Shift its input by 16 pixels,
# and compare with the shifted output.
#
# <details><summary>Answer</summary>
#
# ```python
# x, trained = to_float(val.synthetic[:1]), trained.cpu()
# error = (trained(x.roll(16, dims=-1)) - trained(x).roll(16, dims=-1)).abs().mean(1)
# show(image_grid({"Frame": x, "Difference, times 5": (5 * error).clamp(0, 1)}), "The difference.")
# ```
#
# The network is fully convolutional, and 16 is its largest stride, so the two differ only where its
# receptive field includes a border of the frame. On a small frame, that is most of it. Now shift by
# 1: the strided layers sample other pixels, so the grain can change. That is one source of flicker.
#
# </details>
#
# **Exercise 2.** Lower the bound to 0.05. What can the model still do?
#
# <details><summary>Answer</summary>
#
# ```python
# variant = experiment.recipe("realtime")
# variant.translator.bound = 0.05
# low_bound = try_out(experiment, variant, "low-bound", steps=400)
# show_translations(experiment, {"realtime": trained, "Bound 0.05": low_bound})
# ```
#
# It can still add grain and a tint, but no strong colour. The bound trades realism for a guarantee:
# no pixel ends further than that from the colour filter's.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - Start from the baseline and learn only a residual, and a small model can be enough.
# - A feature extractor can supervise a model that does not need it at inference.
# - A Chamfer distance can use the pairs, and does not penalise their misalignment.
#
# **Next.** Does it help *your* model, on your simulator? Run `make studies DATA=my-directory`.
