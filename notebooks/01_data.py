# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 1. The data, and the domain gap
#
# A simulator renders a street, with a label for every pixel. A camera records the same street, with
# no labels. We call the two kinds of frame *domains*, synthetic and real, and their difference the
# *domain gap*. **How far apart are the two domains, and how much of that distance is colour?**
#
# We will build a translator in four *stages*: a U-Net, Pix2Pix, a transformer and CycleGAN-Turbo,
# in notebooks 2 to 5. Here we pair the frames, split them without leakage, and build the two
# baselines that every stage is compared with. Paths are relative to the project's root directory.
#
# **Assumes:** what a tensor is.
#
# **Takes:** 15 minutes to read, and 20 seconds to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import torch
from IPython.display import Markdown
from matplotlib.figure import Figure

from sim2real_lib.data.loaders import PairedLoader, UnpairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.models.color import ColorCurves
from sim2real_lib.reporting.figures import image_grid, use_style
from sim2real_lib.reporting.lesson import show, show_source, show_translations
from sim2real_lib.reporting.tables import describe_exclusions, format_splits_table
from sim2real_lib.training.experiment import Experiment

experiment = Experiment(profile, data, seed, out)

# %% [markdown]
# ## What is a pair?
#
# A synthetic frame and its *counterpart*, the real frame with the same name. We never match by
# index: one missing file would shift every pair after it. Each file is decoded in full and resized
# once, so a corrupt one raises an error here and not in the middle of training.
#
# With `data = "streets"`, both domains come from our own small renderer, and "real" means "rendered
# to look like a camera's". It stands in for KITTI, so that you can start with no download.

# %%
train, val = experiment.frames["train"], experiment.frames["val"]
manifest = experiment.manifest.to_dict()
Markdown(f"{format_splits_table(manifest)}\n\n{describe_exclusions(manifest)}")

# %%
indices = train.select_example_indices()
x, y = to_float(train.synthetic[indices]), to_float(train.real[indices])
difference = {"Difference": (x - y).abs().mean(1)} if train.paired else {}
show(image_grid({"Synthetic": x, "Real": y} | difference), "Three training frames of each domain.")

# %% [markdown]
# With pairs, a third column shows where they differ. Broad areas are differences of *appearance*:
# sky, exposure, the colour of shade. Thin outlines are *misalignment*: the same pole or
# car, a few pixels away. We want to learn the first kind. The second cannot be predicted from the
# synthetic frame, and it will cause blur in stage 1.
#
# ## Why do we split by scene?
#
# Frames come from videos, which we call *sequences*. Let us ask how far a real frame is from the
# next one in its scene, and how far from a frame of a held-out scene. The distance is the mean
# absolute difference, L1.

# %%
scenes = [frame.scene for frame in train.files.real]
indices = [i for i in range(len(scenes) - 1) if scenes[i] == scenes[i + 1]][:100]
frames = to_float(train.real[indices])
next_frames = to_float(train.real[[i + 1 for i in indices]])
held_out_frames = to_float(val.real[[i % len(val.real) for i in indices]])
{
    "next frame": compute_l1_loss(frames, next_frames),
    "another scene": compute_l1_loss(frames, held_out_frames),
}

# %% [markdown]
# The nearer the next frame is, the more a random split would leak: a model could score well on a
# "held-out" frame by memorising its neighbour. So whole scenes go to one split. We fit the models
# on **train**, select among their checkpoints on **val**, and do not use **test** until notebook 6.
#
# ## What is in a batch?
#
# Stages 1 to 3 learn from pairs, so both frames must get the same crop and the same flip. Stage 4
# samples the two domains independently. The whole difference is the random `stream` of $y$.

# %%
show_source(PairedLoader.__getitem__, UnpairedLoader.__getitem__)

# %%
x, y = PairedLoader(train, batch_size=2, seed=seed)[0]
_, y_unpaired = UnpairedLoader(train, batch_size=2, seed=seed)[0]
counterparts = {"Real, paired": y} if train.paired else {}
figure = image_grid({"Synthetic": x} | counterparts | {"Real, unpaired": y_unpaired})
show(figure, "A batch of synthetic frames, beside the real frames that each loader samples.")

# %% [markdown]
# ## How far does a colour filter get?
#
# The `identity` baseline returns its input. The `color` baseline is *histogram matching*: it maps
# each intensity $v$ of a channel to the real intensity with the same rank. If $C$ is a domain's
# cumulative distribution function, the fraction of its pixels below an intensity, then
#
# $$f(v) = C_\text{real}^{-1}\big(C_\text{synthetic}(v)\big).$$

# %%
show_source(ColorCurves.match)

# %% [markdown]
# By hand: half of a synthetic image has intensity 50 and half at 100. The real one is half 0 and
# half 255. Dark should go to dark and bright to bright.

# %%
low_contrast = torch.tensor([50, 100]).byte().expand(1, 3, 1, 2)
high_contrast = torch.tensor([0, 255]).byte().expand(1, 3, 1, 2)
toy_curves = ColorCurves()
toy_curves.match(low_contrast, high_contrast)
255 * toy_curves(to_float(low_contrast))[0, 0]

# %% [markdown]
# Now on the training split. The baselines take no training step, but they go through `fit` like
# every other method, and so they leave a run that the evaluation treats like any other.

# %%
experiment.fit(experiment.recipe("identity"))
color = experiment.fit(experiment.recipe("color")).translator()

with use_style():
    figure = Figure((3.6, 3))
    ax = figure.subplots()
    ax.plot([0, 255], [0, 255], "--", color="gray", label="identity")
    for channel, curve in zip(["red", "green", "blue"], color.curves, strict=True):
        ax.plot(255 * curve, color=channel, label=channel)
    ax.set(xlabel="synthetic intensity", ylabel="real intensity")
    ax.legend(frameon=False)
show(figure, "The three tone curves, against the diagonal that would change nothing.")

# %%
show_translations(experiment, {"color": color})

# %% [markdown]
# Where a curve is steeper than the diagonal, the camera has more contrast than the simulator. Now
# compare the middle column with the right one, and list what is still wrong.

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make report` runs this file, so keep your
# cells in a copy, such as `my_copy.py`.
#
# **Exercise 1.** A grey car and a grey sky have the same three values in the simulator. What can
# the curves do about them? Check by shuffling the pixels of a frame before and after the curves.
#
# <details><summary>Answer</summary>
#
# ```python
# x, color = to_float(val.synthetic[:1]), color.cpu()
# permutation = torch.randperm(x.shape[-1])
# torch.equal(color(x[..., permutation]), color(x)[..., permutation])
# ```
#
# Nothing different. A pixel gets the same colour at any position, so if the sky turns blue, the
# car does too. Distinguishing them takes context: a function of the neighbourhood.
#
# </details>
#
# **Exercise 2.** Fit the curves to one frame of each domain, instead of the whole training split.
# How much do they change, and why?
#
# <details><summary>Answer</summary>
#
# ```python
# single_frame = ColorCurves()
# single_frame.match(train.synthetic[:1], train.real[:1])
# show_translations(experiment, {"All frames": color, "One frame": single_frame})
# f"{255 * (single_frame.curves - color.curves).abs().mean():.1f} intensity levels apart on average"
# ```
#
# A histogram mixes the camera with the content. From one frame, the curves also learn that
# frame's exposure, and how much sky it happens to show.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - The domain gap has a part that can be learned, appearance, and a part that cannot, misalignment.
# - Neighbouring frames leak, so we split by scene.
# - A colour filter costs nothing, and every later stage must be compared with it.
#
# **Next.** What can a model do if each pixel also sees its surroundings? Notebook 2 tries a U-Net.
