# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Which one is best?
#
# **What does it mean for a translation to be good, and do our four answers agree?**
#
# We first try the metrics on cases that we understand, and only then on the models. This notebook
# uses the runs that notebooks 1 to 5 left, and trains any that is missing or stale.
#
# **Assumes:** notebooks 1 to 5, and what a confidence interval is.
#
# **Takes:** 25 minutes to read, and a minute to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seeds = []  # such as [7, 8, 9]; empty means the profile's
out = ""  # empty means build/<data>-<profile>

# %%
import numpy as np
import torch
from IPython.display import Markdown
from torchvision.transforms.v2.functional import gaussian_blur

from sim2real_lib.evaluation.scoring import evaluate_methods
from sim2real_lib.metrics.intervals import Estimate
from sim2real_lib.metrics.kid import compute_kernel, compute_kid, compute_mmd
from sim2real_lib.metrics.scores import Scorer, compute_pixel_errors
from sim2real_lib.models.pretrained import LPIPS
from sim2real_lib.models.translator import translate_frames
from sim2real_lib.reporting.charts import plot_validation_curves
from sim2real_lib.reporting.figures import image_grid, plot_titled_images
from sim2real_lib.reporting.findings import Findings
from sim2real_lib.reporting.lesson import show, show_source
from sim2real_lib.reporting.tables import format_cost_table, format_scores_table, get_method_titles
from sim2real_lib.training.experiment import Experiment

experiment = Experiment(profile, data, out=out).copy_for_seeds(seeds)[0]

# %% [markdown]
# ## What do the paired metrics measure?
#
# L1 is the mean absolute error. PSNR is the mean squared error on a logarithmic scale, on which
# higher is better: $\text{PSNR} = -10 \log_{10} \text{MSE}$ for values in $[0, 1]$.
#
# LPIPS (Zhang et al., 2018) compares features instead of pixels. With $\phi_l$ the unit-length
# features of VGG's layer $l$, and weights $w_l$ fitted to human judgements,
#
# $$\text{LPIPS}(\hat y, y) = \sum_l \operatorname{mean}_{i,j}
#   \big\| w_l \odot (\phi_l(\hat y)_{ij} - \phi_l(y)_{ij}) \big\|^2$$

# %%
show_source(compute_pixel_errors, LPIPS.compute_distance)

# %% [markdown]
# Let us distort real frames in two ways. Shifted sideways by a few pixels, a frame is still a
# perfect photograph. Blurred, it is not. Which does each metric prefer?

# %%
val = experiment.frames["val"]
real = val.real[val.select_example_indices()]
shift = max(1, real.shape[-1] // 72)
distorted = {
    "Shifted": real.roll(shift, dims=-1),
    "Blurred": gaussian_blur(real, 6 * shift + 1, float(shift)),
}
show(image_grid({"Real": real} | distorted), "Three real frames, slightly shifted, and blurred.")
scores = Scorer(real, experiment.settings.inception, experiment.device)(distorted, ["lpips"])
{name: {metric: round(value, 3) for metric, value in row.items()} for name, row in scores.items()}

# %% [markdown]
# Where L1 prefers the blur and LPIPS the shift, you see on a small scale what separates the U-Net
# from Pix2Pix.
#
# ## How do we compare sets instead of pairs?
#
# KID (Bińkowski et al., 2018) turns each frame into $d = 2048$ Inception features, and measures
# their similarity with the kernel $k(a, b) = (a^\top b / d + 1)^3$. With generated frames $g$ and
# real frames $r$, it is the squared *maximum mean discrepancy* (MMD) between the two sets:
#
# $$\text{KID} = \mathbb{E}\,k(g_1, g_2) + \mathbb{E}\,k(r_1, r_2) - 2\,\mathbb{E}\,k(g, r)$$
#
# It is zero when frames are as similar to those of the other set as to those of their own. We
# estimate it on 100 random subsets, and report their mean and standard deviation.

# %%
show_source(compute_kernel, compute_mmd, compute_kid)

# %% [markdown]
# By hand, with $d = 1$: every generated feature is 1 and every real one is 0. Then
# $k(g_1, g_2) = 8$ and the other two are 1, so KID is $8 + 1 - 2 = 7$. Two samples of one
# distribution should give about zero. The estimate is unbiased, so it can fall on either side.

# %%
torch.manual_seed(experiment.seed)
{
    "ones against zeros": compute_kid(torch.ones(8, 1), torch.zeros(8, 1)),
    "noise against noise": compute_kid(torch.randn(100, 64), torch.randn(100, 64)),
}

# %% [markdown]
# ## How sure can we be?
#
# Another street or another seed would give another score. Frames of one scene are nearly the same
# measurement, so our unit is a block of them. Leave out each of $B$ blocks in turn, and get scores
# $s_1, \dots, s_B$ with mean $\bar s$. The *jackknife* estimate of the score's variance is
#
# $$\frac{B - 1}{B} \sum_{b=1}^{B} (s_b - \bar s)^2$$

# %%
show_source(Estimate.margin.fget)

# %% [markdown]
# By hand: five scenes of ten equal frames score 1, 2, 3, 4 and 5. Leaving one out gives 3.5, 3.25,
# 3, 2.75 and 2.5, so the variance is $0.8 \times 0.625 = 0.5$. With only five blocks, a 95%
# interval needs 2.78 standard errors (Student's $t$), so the margin is $2.78 \sqrt{0.5} = 1.96$.
# Treating the fifty frames as independent would give 0.40, five times too narrow.

# %%
values = np.repeat([1.0, 2, 3, 4, 5], 10)
masks = values != np.arange(6)[:, None]  # all frames, and then all but each scene
by_block = Estimate((masks @ values / masks.sum(1))[None])
{"by block": round(by_block.margin, 2), "by frame": round(2 * float(values.std()) / 50**0.5, 2)}

# %% [markdown]
# ## How do the methods score?
#
# Every checkpoint is already selected, so now we may look at test. `evaluate_methods` writes
# `results.json`, from which the article takes every number and every ranking. The ± is half of the
# 95% interval, and the last row gives KID a scale: the real training frames. *Real time*, if it is
# listed, is notebook 8's translator. First val:

# %%
results = evaluate_methods(experiment, seeds)
Markdown(format_scores_table(results, "val"))

# %% [markdown]
# The checkpoints were selected on val, so its scores are optimistic. Nothing was selected on test:

# %%
findings = Findings(results)
summary = f"{findings.describe_leaders()} {findings.describe_uncertainty()}"
Markdown(f"{format_scores_table(results, 'test')}\n\n{summary}")

# %% [markdown]
# Read Turbo's row with care: it is selected by KID, and † marks that it trains on LPIPS's features.
# And what does each score cost?

# %%
Markdown(format_cost_table(results))

# %%
show(plot_validation_curves(results), "Each trained method's validation score against the step.")

# %% [markdown]
# A ring marks the selected checkpoint. A curve that still falls at the end needs more steps.
# Finally, rank the images yourself, and see which metric agrees with you.

# %%
(index,) = val.select_example_indices(1)
images = {}
for method, title in get_method_titles(results).items():
    translator = experiment.get_run(method).translator()
    (images[title],) = translate_frames(translator, val.synthetic[[index]], experiment.device)
images["Real"] = val.real[index]
figure = plot_titled_images(images, columns=3)
show(figure, "One validation frame through each method, and the real one.")

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you unfold its answer. `make report` runs this file, so keep your
# cells in a copy, such as `mine.py`.
#
# **Exercise 1.** A "translator" ignores its input, and returns the real val frames in reverse
# order. How does it score?
#
# <details><summary>Answer</summary>
#
# ```python
# experiment.scorer("val")({"replaced": val.real.flip(0)})
# ```
#
# Its KID is about zero, or even below, because the two sets are the same. Its L1 and LPIPS are
# poor, and the simulator's labels fit none of its frames. KID cannot tell translating from
# replacing.
#
# </details>
#
# **Exercise 2.** Two methods have intervals that overlap. Can their difference still be
# significant? Make a method that is 0.1 worse than the toy example above, on every frame.
#
# <details><summary>Answer</summary>
#
# ```python
# worse = Estimate(by_block.scores + 0.1)
# {"each": worse.margin, "their difference": (worse - by_block).margin}
# ```
#
# Yes. Each score is uncertain by 1.96, because the scenes differ. But both methods saw the same
# scenes, and the difference is the same in each. So we test the paired difference.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - L1 and PSNR ask about pixels, LPIPS about a pair's features, and KID about sets. Each has
# failure cases.
# - Frames of a video are not independent, so our intervals count blocks.
# - A difference is significant only when its own confidence interval excludes zero.
#
# **Next.** Does any of this help a model that learns from the frames? Notebook 7 studies that.
