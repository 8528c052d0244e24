# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 7. Studies: what is a translation good for?
#
# We translate in order to train other models, and none of our four metrics asks about that.
# **Does a translation help a model that learns from it, and what else did the scores hide?**
#
# Each study takes translators, and knows nothing of how they were made. One whose input is missing
# is skipped, with the reason. Notebook 8's translator, *Real time*, joins them once it is trained.
#
# **Assumes:** notebook 6, and the cross-entropy loss. Runs that are missing are trained here.
#
# **Takes:** 30 minutes to read, and 7 minutes to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory or .toml file of your own; two of the studies need its labels
seeds = []  # such as [7, 8, 9]; empty means the profile's
labelled = ""  # a directory of real frames and their labels; empty means the data's own
out = ""  # empty means build/<data>-<profile>

# %%
import torch
from IPython.display import Markdown

from sim2real_lib.data.classes import IGNORED  # noqa: F401 (exercise 1 uses it)
from sim2real_lib.data.pairing import find_consecutive_indices
from sim2real_lib.evaluation.results import Studies, write_studies
from sim2real_lib.evaluation.scoring import evaluate_methods
from sim2real_lib.evaluation.studies.downstream import (
    estimate_downstream_miou,
    evaluate_segmenter,
    run_downstream_study,
)
from sim2real_lib.evaluation.studies.flicker import run_flicker_study
from sim2real_lib.evaluation.studies.inputs import open_split, read_real_labelled_frames
from sim2real_lib.evaluation.studies.label_consistency import run_label_consistency_study
from sim2real_lib.evaluation.studies.misalignment import run_misalignment_study
from sim2real_lib.evaluation.studies.pretraining import reset_backbone, run_pretraining_study
from sim2real_lib.metrics.flicker import compute_warping_error
from sim2real_lib.metrics.scores import compute_total_variation
from sim2real_lib.metrics.segmentation import compute_confusion_matrices, compute_miou
from sim2real_lib.reporting.charts import plot_downstream_scores, plot_misalignment
from sim2real_lib.reporting.figures import image_grid, plot_image_tiles
from sim2real_lib.reporting.findings import describe_classes, describe_studies
from sim2real_lib.reporting.lesson import show, show_source, show_translations
from sim2real_lib.reporting.tables import (
    format_studies_table,
    format_trials_table,
    get_method_titles,
)
from sim2real_lib.training.experiment import Experiment

experiments = Experiment(profile, data, out=out).copy_for_seeds(seeds)
experiment = experiments[0]
results = evaluate_methods(experiment, seeds)
translators = {
    method: [seeded.get_run(method).translator() for seeded in experiments]
    for method in results.runs
}
train, test = open_split(experiment, "train"), open_split(experiment, "test")
studies = Studies(inputs=results.inputs)  # each study fills its own fields


def summarize_study(study):
    description = describe_studies(results, studies)[study]
    if study in studies.left_out:
        return Markdown(description)
    if study in ("downstream", "layout"):
        description = f"{describe_classes(studies)} {description}"
    return Markdown(f"{format_studies_table(results, studies, study)}\n\n{description}")


# %% [markdown]
# ## Does it help downstream?
#
# A segmenter predicts the class of every pixel. We train a small one on translated frames with the
# simulator's labels, and test it on real labelled ones. Its score is the intersection over union of
# the pixels $P_c$ that it gives to class $c$ and the pixels $T_c$ that truly belong there, averaged
# over the classes:
#
# $$\text{mIoU} = \operatorname{mean}_c \frac{|P_c \cap T_c|}{|P_c \cup T_c|}$$

# %%
show_source(compute_miou)

# %% [markdown]
# By hand: of four pixels, three are road and one is a car, and we call them all road. We are right
# three times in four. But road has an IoU of 3/4 and the car of 0, so the mIoU is 37.5%.

# %%
prediction, label = torch.tensor([[[0, 0, 0, 0]]]), torch.tensor([[[0, 0, 0, 5]]])
compute_miou(compute_confusion_matrices(prediction, label))

# %% [markdown]
# Every method gets the same steps and the same seeds, at least three, which fix the initial weights
# and the batches. If a method was trained with several seeds, we cycle through its runs.

# %%
show_source(evaluate_segmenter, estimate_downstream_miou)

# %%
run_downstream_study(studies, translators, train, read_real_labelled_frames(experiment, labelled))
if studies.downstream:
    show(plot_downstream_scores(results, studies), "Each method's downstream mIoU, with its seeds.")
summarize_study("downstream")

# %% [markdown]
# ## Do the labels still fit?
#
# *Label consistency* is measured by an *evaluation segmenter*. It sees no translated frame in
# training, only the simulator's own, with random colours and blur, so that it depends on shapes
# more than on style. It then segments each translated test frame, and we compare its predictions
# with the labels. `identity` shows how accurate the evaluation segmenter itself is.

# %%
show_source(run_label_consistency_study)

# %% [markdown]
# For each method we show the frame that loses the most. Magenta marks the pixels that are
# misclassified only after translation.

# %%
in_test, test_labels = test.annotations  # indices of the labelled test frames, and their labels
worst_frames = run_label_consistency_study(studies, translators, train, test)
magenta = torch.tensor([255, 0, 255], dtype=torch.uint8).view(3, 1, 1)
images, titles = [], []
for method, (synthetic, generated, new_errors) in worst_frames.items():
    images += [synthetic, generated, magenta.where(new_errors, generated)]
    titles += ["Synthetic", get_method_titles(results)[method], "New errors"]
if images:
    figure = plot_image_tiles(images, titles, columns=3)
    show(figure, "Each method's worst frame, with its errors.", "worst")
summarize_study("layout")

# %% [markdown]
# ## Does it flicker?
#
# The *optical flow* is an estimate of each pixel's motion. Let $w$ *warp* frame $t + 1$ onto frame
# $t$: resample it along the optical flow of the input. The difference that remains in the
# translation is its *warping error*. The flow is imperfect, so we divide by the warping error of
# the input itself:
#
# $$\text{flicker} = \frac{\sum_t |G(x_t) - w(G(x_{t+1}))|}{\sum_t |x_t - w(x_{t+1})|}$$

# %%
show_source(compute_warping_error, run_flicker_study)

# %% [markdown]
# So `identity` has 1, and a translator that doubles all contrasts has 2. The real video, with its
# own flow and the same divisor, shows how much change is natural.

# %%
run_flicker_study(studies, translators, test)
followed = find_consecutive_indices(test.files.synthetic)  # each t that has a frame t + 1
summarize_study("flicker")

# %% [markdown]
# ## Is misalignment why L1 blurs?
#
# Notebook 2 argued so with five pixels. Our renderer can test it, whatever data you chose above: it
# draws the same streets with any misalignment, where 0 is exact and 1 is the usual. We train the
# U-Net on each, and score them all on the aligned val frames, so that only the training differs.
# We measure sharpness as *total variation*, the mean difference between neighbouring pixels.

# %%
show_source(compute_total_variation, run_misalignment_study)

# %%
examples = run_misalignment_study(studies, experiment)
columns = {f"Trained at {misalignment:g}": frames for misalignment, frames in examples.items()}
show(image_grid(columns), "Two frames from U-Nets that were trained at each misalignment.")
show(plot_misalignment(studies.misalignment), "Sharpness and LPIPS against misalignment.")
Markdown(describe_studies(results, studies)["misalignment"])

# %% [markdown]
# ## What does pretraining buy?
#
# We take stage 4's recipe, reinitialize its backbone's weights at random, and train it for the same
# steps. The LoRA branches and the skip connections start as they did before.

# %%
show_source(reset_backbone, run_pretraining_study)

# %%
turbos = run_pretraining_study(studies, experiment, translators["turbo"][0])
show_translations(experiment, {f"From {name}": t for name, t in turbos.items()}, "pretraining")
Markdown(format_trials_table("Initialization, on test", studies.pretraining))

# %% [markdown]
# The last study needs a reader: the article has a blind test, in which you pick the more
# photographic of two frames. We save what we have measured as `studies.json`.

# %%
write_studies(experiment.output_directory, studies)

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you unfold its answer. `make studies` runs this file, so keep your
# cells in a copy, such as `mine.py`.
#
# **Exercise 1.** Shift every label map four pixels to the right, as a translator that shifts the
# scene would. How much mIoU does a perfect segmenter lose, and in which classes?
#
# <details><summary>Answer</summary>
#
# ```python
# if in_test:
#     shifted = test_labels.roll(4, dims=-1)
#     predictions = shifted.where(shifted != IGNORED, test_labels)
#     matrix = compute_confusion_matrices(predictions, test_labels, len(test.class_names)).sum(0)
#     union = matrix.sum(0) + matrix.sum(1) - matrix.diagonal()
#     print(compute_miou(matrix), dict(zip(test.class_names, matrix.diagonal() / union)))
# ```
#
# The classes with a long boundary for their area lose the most. Each class counts the same in mIoU,
# however few pixels it has.
#
# </details>
#
# **Exercise 2.** Add noise to the test frames: once new noise for each frame, and once the same
# noise for all. Does the fixed pattern flicker?
#
# <details><summary>Answer</summary>
#
# ```python
# noise = 12 * torch.randn(test.synthetic.shape)
# noisy = [(test.synthetic + n).clamp(0, 255).byte() for n in (0, noise, noise[:1])]
# compute_warping_error(test.synthetic, noisy, followed)
# ```
#
# Wherever the scene moves, yes. A pattern that stands still on the screen slides over the street,
# like dirt on a windscreen, and the flow does not explain that.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - The test of a translation is the model that learns from it, which a pixel score need not
# predict.
# - A metric needs a baseline: `identity` for label consistency, and the real video for flicker.
# - A simulator lets us test an explanation, by varying its cause.
#
# **Next.** Can one small model do well on all of these, in real time? Notebook 8 tries.
