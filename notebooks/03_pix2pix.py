# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. Pix2Pix: a loss that learns
#
# A pixel loss is low for a smooth image that nobody would take for a photograph. **What
# changes when a second network is trained to detect that?**
#
# We keep notebook 2's U-Net, its initial weights and its batches, and change only the loss.
#
# **Assumes:** notebook 2. If its run is missing, a cell here trains it.
#
# **Takes:** 20 minutes to read, and a minute to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import copy

import torch
from matplotlib.patches import Rectangle

from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.losses.adversarial import compute_adversarial_loss
from sim2real_lib.losses.pix2pix import Pix2Pix
from sim2real_lib.models.discriminators import PatchGAN
from sim2real_lib.reporting.charts import plot_loss_curves
from sim2real_lib.reporting.figures import image_grid, use_style
from sim2real_lib.reporting.lesson import show, show_selection, show_source, show_translations
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipes.paired import build_pix2pix_recipe

experiment = Experiment(profile, data, seed, out)

# %%
show_source(build_pix2pix_recipe)
recipe = experiment.recipe("pix2pix")

# %% [markdown]
# ## What does the discriminator classify?
#
# A generative adversarial network (GAN) has two parts. The *generator* $G$ is our translator. The
# *discriminator* $D$ is a classifier of real against generated frames. Here it receives the
# synthetic frame, concatenated with a real or a generated one. It returns a grid of logits, which a
# sigmoid turns into probabilities. Each logit depends on one small patch, hence the name
# *PatchGAN*. So it responds to texture, and leaves the layout to L1.

# %%
show_source(PatchGAN)

# %% [markdown]
# `synthetic_gain` is 1 in the paper. Our short profiles lower it: at 1, their discriminator
# recognises real pairs by their misalignment, and the generator learns to imitate that instead of
# texture.
#
# How large is that patch, the receptive field? Work backwards from one logit. A layer with a kernel
# of 4 and stride $s$ needs $s\,(r - 1) + 4$ inputs to give $r$ outputs.

# %%
receptive_field = 1
for stride in reversed([2, 2, 2, 1, 1]):
    receptive_field = stride * (receptive_field - 1) + 4
    print(f"{receptive_field} x {receptive_field}")

# %% [markdown]
# ## What is the objective?
#
# $D(x, y)$ is the discriminator's probability that $y$ is real. $D$ maximises the first two terms,
# the *adversarial loss*, and $G$ minimises the last two (Isola et al., 2017):
#
# $$\min_G \; \max_D \; \mathbb{E}\,\log\, D(x, y) + \mathbb{E}\,\log\big(1 - D(x, G(x))\big)
#   + \lambda\, \mathbb{E}\,|G(x) - y|$$

# %%
show_source(compute_adversarial_loss, Pix2Pix)

# %% [markdown]
# A discriminator at chance gives the logit 0, a probability of one half, and has a loss of
# $\ln 2 = 0.693$. A confident, correct prediction has almost no loss. A confident, wrong one has a
# large loss.

# %%
logits = 0.0, 4.0, -4.0
{logit: round(compute_adversarial_loss(torch.tensor(logit)).item(), 3) for logit in logits}

# %% [markdown]
# Now one step by hand, on a copy. The objective pauses at each `yield`, so the generator's loss is
# computed only after the discriminator's update.

# %%
recipe_copy = copy.deepcopy(recipe)
x, y = PairedLoader(experiment.frames["train"], batch_size=2, seed=seed)[0]
for optimizer_name, loss_terms in recipe_copy.objective(x, y):
    optimizer = recipe_copy.optimizers[optimizer_name]
    optimizer.zero_grad()
    sum(loss_terms.values()).backward()
    optimizer.step()
    print(optimizer_name, {name: round(loss.item(), 3) for name, loss in loss_terms.items()})

# %% [markdown]
# ## What does it learn?
#
# Selecting by L1 would pick the smoothest checkpoint and cancel the discriminator's effect. We
# select by LPIPS, which compares the features of a pretrained network; notebook 6 explains it.

# %%
run = experiment.fit(recipe)
show_selection(run)
show(plot_loss_curves(run.history), "The loss terms of both networks against the step.")

# %% [markdown]
# Do not expect these curves to fall: each network's loss depends on how good the other is. The
# discriminator's two terms are halved, so 0.35 each means that it is at chance, and 0 that it is
# always right.
#
# ## What does the trained discriminator predict?
#
# The state from which a run resumes holds both networks as they were at the last step. We overlay
# the discriminator's grid on a real frame and a generated one. Cells are 8 pixels apart. Because of
# the padding, the receptive field of cell $(i, j)$ starts at pixel $(8i - 23, 8j - 23)$.

# %%
state = run.load_state()
assert state, "The run has no last.pt. Remove its directory, and train it again."
networks = copy.deepcopy(recipe).collect_networks()
networks.load_state_dict(state["networks"])
val = experiment.frames["val"]
indices = val.select_example_indices(1)
x, y = to_float(val.synthetic[indices]), to_float(val.real[indices])
G, D = networks["translator"], networks["discriminator"]
with torch.no_grad():
    frames = torch.cat([y, G(x)])
    # One frame per call, as in training: batch normalisation would mix their statistics.
    probabilities = torch.cat([D(x, frame[None]) for frame in frames]).sigmoid()[:, 0]

grayscale = frames.mean(1, keepdim=True).expand_as(frames)
figure = image_grid({"Real (top) and generated": frames, "Discriminator output": grayscale})
rows, columns = probabilities.shape[1:]
row, column = rows // 2, columns // 2
for frame_ax, grid_ax, grid in zip(figure.axes[::2], figure.axes[1::2], probabilities, strict=True):
    for ax in (frame_ax, grid_ax):
        ax.autoscale(False)
        corner = 8 * column - 23.5, 8 * row - 23.5
        ax.add_patch(Rectangle(corner, 70, 70, fill=False, color="#E69F00", lw=2))
    extent = 7.5, 7.5 + 8 * columns, 7.5 + 8 * rows, 7.5
    heat_map = grid_ax.imshow(grid, "RdBu", vmin=0, vmax=1, extent=extent, alpha=0.85)
    grid_ax.plot(8 * column + 11.5, 8 * row + 11.5, "ko", mfc="none")
with use_style():
    figure.colorbar(heat_map, ax=figure.axes, label="probability of real", shrink=0.6)
alt_text = "The discriminator's receptive field, and its output on a real and a generated frame."
show(figure, alt_text, "patchgan")

# %% [markdown]
# Blue is "real" and red is "generated". Where the two grids look alike, the discriminator cannot
# distinguish the frames.
#
# ## Did the discriminator help?

# %%
pix2pix = run.translator(like=recipe.translator)
unet = experiment.ensure_run("unet").translator()
show_translations(experiment, {"unet": unet, "pix2pix": pix2pix})

# %% [markdown]
# Compare the trees and the road in the two middle columns. Is there detail that the U-Net lacks?
# Is it the real frame's detail, or a periodic artefact that only resembles it?

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make report` runs this file, so keep your
# cells in a copy, such as `my_copy.py`. What you train here goes to `trials/` in the output
# directory, so the runs of the article stay as they are.
#
# **Exercise 1.** Confirm the receptive field by experiment: which pixels of $y$ can change one
# logit?
#
# <details><summary>Answer</summary>
#
# ```python
# y = torch.rand(1, 3, 128, 128, requires_grad=True)
# PatchGAN(8).eval()(torch.rand(1, 3, 128, 128), y)[0, 0, 7, 7].backward()
# mask = y.grad[0].ne(0).any(0)
# int(mask.any(1).sum()), int(mask.any(0).sum())
# ```
#
# The gradient is zero outside a square of 70 by 70. In training mode, batch normalisation would
# make every logit depend on every pixel, which is why we call `eval()`.
#
# </details>
#
# **Exercise 2.** Set $\lambda$ to 0, so that only the adversarial loss remains. What preserves the
# layout now?
#
# <details><summary>Answer</summary>
#
# ```python
# from sim2real_lib.reporting.lesson import try_out
#
# variant = experiment.recipe("pix2pix")
# variant.objective.l1_weight = 0
# without_l1 = try_out(experiment, variant, "no-l1")
# show_translations(experiment, {"pix2pix": pix2pix, "Without L1": without_l1})
# ```
#
# Very little: the skip connections, and the attenuated $x$ in the discriminator's input. The run
# may even *collapse* to one flat colour. Once the output's sigmoid saturates at 0 or 1, its
# gradient vanishes, and training cannot recover. So L1 preserves the layout, and it also stabilises
# adversarial training.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - A discriminator is a loss that learns what distinguishes generated frames from real ones.
# - Its receptive field is small, so it constrains texture, and L1 still preserves the layout.
# - Its losses do not measure progress, so we select a checkpoint by another score.
#
# **Next.** We changed the loss and kept the network. What if we do the opposite? See notebook 4.
