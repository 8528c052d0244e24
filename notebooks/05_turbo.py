# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. CycleGAN-Turbo: a pretrained model, and no pairs
#
# Misaligned pairs penalise sharp detail, and most simulators have no pairs at all. **Can we adapt a
# pretrained image generator, from two unpaired sets of frames?**
#
# This is the method of Parmar et al. (2024), and it builds on notebook 3's discriminator. The
# `paper` profile adapts SD-Turbo. The others run the same code on a **miniature**: the same kinds
# of layers at small width, pretrained briefly on our own training frames. It shows how the method
# works, but it has none of what SD-Turbo learned from its far larger training set.
#
# **Assumes:** notebook 3, but nothing about diffusion. The notebook runs on its own.
#
# **Takes:** 30 minutes to read, and 3 minutes to run on two cores.

# %% tags=["parameters"]
profile = "quick"  # smoke, quick, long, paper, or a .toml file of your own
data = "streets"  # or a directory that holds synthetic/ and real/
seed = 7
out = ""  # empty means build/<data>-<profile>

# %%
import copy

import torch

from sim2real_lib.data.loaders import UnpairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.losses.cycle import CycleGAN
from sim2real_lib.models.discriminators import ClipDiscriminators
from sim2real_lib.models.turbo import SYNTHETIC, SkipVAE, Turbo, add_lora
from sim2real_lib.reporting.charts import plot_loss_curves
from sim2real_lib.reporting.figures import plot_titled_images
from sim2real_lib.reporting.lesson import show, show_selection, show_source, show_translations
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipes.turbo import build_turbo_recipe
from sim2real_lib.training.step import train_step

experiment = Experiment(profile, data, seed, out)

# %% [markdown]
# The first time, this cell also pretrains the miniature, to reconstruct frames and to denoise.

# %%
show_source(build_turbo_recipe)
recipe = experiment.recipe("turbo")

# %% [markdown]
# ## How does a denoiser become a translator?
#
# A diffusion model learns to remove noise that was added to an image in timesteps, $t = 0$ to 999.
# SD-Turbo is one, which generates an image from a text prompt in a single step. It works on a
# *latent* $z_0$: a small feature map that an encoder computes from the image, and a decoder turns
# back into one. Those two are the VAE. Between them is the *denoiser* $\epsilon$, a UNet that
# predicts the noise in $z_t = \sqrt{a}\, z_0 + \sqrt{1 - a}\,\text{noise}$, given a prompt $c$. The
# fraction of signal variance $a$ (`alpha_bar` in the code) is smallest at $t = 999$. Solve for
# $z_0$ there, and we have a generator that takes one step:
#
# $$z_0 = \frac{z - \sqrt{1 - a}\; \epsilon(z, 999, c)}{\sqrt{a}}$$
#
# CycleGAN-Turbo passes the latent $z$ of our frame where the model expects noise, with a prompt
# that names the target domain.

# %%
show_source(Turbo.translate)

# %% [markdown]
# By hand: add noise to a latent of 1, and remove it with a prediction that is exact, and one that
# is 0.01 off.

# %%
alpha_bar = recipe.translator.alpha_bar
signal_scale, noise_scale = alpha_bar**0.5, (1 - alpha_bar) ** 0.5
z = signal_scale * 1.0 + noise_scale * 0.5
{epsilon: round((z - noise_scale * epsilon) / signal_scale, 3) for epsilon in (0.5, 0.51)}

# %% [markdown]
# The error has grown 14.6-fold. Little of the frame survives that step, and the latent is only an
# eighth of its height anyway. So the decoder gets skip connections from the encoder, as in the
# U-Net. Their weights start at almost zero, so that the pretrained decoder's output is unchanged at
# first.

# %%
show_source(SkipVAE.decode)

# %% [markdown]
# ## What do we train?
#
# The pretrained weights $W$ stay frozen. Low-rank adaptation (Hu et al., 2022) adds a *LoRA branch*
# $BAx$ to each layer, $Wx + \frac{\alpha}{r} BAx$, where $A$ has $r$ rows and $B$ starts at zero.
# We train $A$ and $B$, the skip connections, and the UNet's first layer. The wider the backbone,
# the smaller their fraction of the parameters.

# %%
show_source(add_lora)
parameters = list(recipe.translator.parameters())
{
    "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
    "frozen": sum(parameter.numel() for parameter in parameters if not parameter.requires_grad),
}

# %% [markdown]
# ## What can replace the pairs?
#
# We train two generators, $G$ to the real domain and $F$ to the synthetic one, with three losses
# (Zhu et al., 2017). Each distance is a weighted sum of L1 and LPIPS, with weights of its own.
#
# $$\begin{aligned}
# \mathcal{L} &= d_c(F(G(x)), x) + d_c(G(F(y)), y) && \text{cycle consistency} \\
# &+ d_i(G(y), y) + d_i(F(x), x) && \text{identity} \\
# &+ \lambda\, \mathcal{L}_\text{adversarial} && \text{adversarial}
# \end{aligned}$$
#
# The adversarial loss is notebook 3's $-\log D$, with a discriminator for each domain. It requires
# $G(x)$ to look real. The *cycle-consistency loss* requires that $x$ can be reconstructed from it.
# The *identity loss* requires that a frame which is already in the target domain stays unchanged.

# %%
show_source(CycleGAN)

# %% [markdown]
# The discriminators do not start from scratch. They are small output networks, or heads, on a
# *feature extractor*: a frozen, pretrained network. Here that is CLIP, which was trained on
# hundreds of millions of images (Kumari et al., 2022).

# %%
show_source(ClipDiscriminators.extract_features)

# %% [markdown]
# Here is one step, on a copy and a small crop. Each of the two discriminators has three heads, and
# six heads at chance have a loss of $6 \ln 2 = 4.16$. The discriminators' terms have the weight
# $\lambda / 2 = 0.25$, so by hand each should start near 1.04.

# %%
batch = UnpairedLoader(experiment.frames["train"], batch_size=1, crop=(32, 32), seed=seed)[0]
losses = train_step(copy.deepcopy(recipe), batch)
{name: round(loss.item(), 2) for name, loss in losses.items()}

# %% [markdown]
# ## What does it learn?
#
# A method without pairs should not be selected by them. We select by KID, which compares the set of
# translations with the set of real frames.

# %%
run = experiment.fit(recipe)
show_selection(run)
show(plot_loss_curves(run.history), "The loss terms of both optimizers against the step.")

# %%
trained = run.translator(like=recipe.translator)
show_translations(experiment, {"turbo": trained})

# %% [markdown]
# Is every car still there, and still its own colour? Nothing in the loss says so directly. Now
# translate a frame of each domain, and reconstruct it.

# %%
val, device = experiment.frames["val"], experiment.device
indices = val.select_example_indices(1)
x, y = to_float(val.synthetic[indices]).to(device), to_float(val.real[indices]).to(device)
trained.to(device)
with torch.no_grad():
    y_hat, x_hat = trained(x), trained(y, to=SYNTHETIC)
    x_cycle = {"x, synthetic": x, "G(x)": y_hat, "F(G(x))": trained(y_hat, to=SYNTHETIC)}
    y_cycle = {"y, real": y, "F(y)": x_hat, "G(F(y))": trained(x_hat)}
trained.cpu()  # to leave the GPU's memory to the next training run
images = {title: batch[0].cpu() for title, batch in (x_cycle | y_cycle).items()}
figure = plot_titled_images(images, columns=3)
show(figure, "A frame of each domain, its translation, and its reconstruction.", "cycle")

# %% [markdown]
# The last column should match the first. Whatever is missing there was lost in the cycle.

# %% [markdown]
# ## Exercises
#
# Try each in a new cell before you expand its answer. `make report` runs this file, so keep your
# cells in a copy, such as `my_copy.py`.
#
# **Exercise 1.** Suppose that $G$ and $F$ both swap the red and the blue channel. Which loss
# penalises that?
#
# <details><summary>Answer</summary>
#
# ```python
# def swap_channels(frames):
#     return frames.flip(1)
#
#
# x_cycle, y_identity = swap_channels(swap_channels(x)), swap_channels(y)
# {"cycle": (x_cycle - x).abs().mean(), "identity": (y_identity - y).abs().mean()}
# ```
#
# Two swaps cancel, so the cycle-consistency loss is zero. The discriminator may reject an orange
# sky, but a blue car is as real as a red one. Only the identity loss protects the car: $G$ would
# recolour real frames too.
#
# </details>
#
# **Exercise 2.** How much of the image passes through the denoiser, and how much through the skip
# connections? Set their weights in the trained model to zero.
#
# <details><summary>Answer</summary>
#
# ```python
# ablated = copy.deepcopy(trained)
# for parameter in ablated.vaes[1].skips.parameters():
#     parameter.zero_()
# show_translations(experiment, {"turbo": trained, "Without skips": ablated})
# ```
#
# What remains came through a latent with a 64th of the pixels. Whatever is gone, the decoder had
# learned to take from the skip connections. In the miniature, that can be the whole street.
#
# </details>
#
# **Exercise 3.** What does the model generate before any of this training?
#
# <details><summary>Answer</summary>
#
# ```python
# show_translations(experiment, {"Untrained": recipe.translator.deployed(), "turbo": trained})
# ```
#
# The LoRA branches start at zero and the skip connections almost so, which leaves the backbone. It
# treats our latent as pure noise, and removes most of it. Training has to teach it that this
# "noise" is the image.
#
# </details>

# %% [markdown]
# ## What we learned
#
# - One step of a diffusion model is a generator, which LoRA branches can turn into a translator.
# - Without pairs, the cycle-consistency and identity losses keep the content, and the adversarial
#   loss changes the appearance.
# - None of them guarantees that a car keeps its colour, so we have to look.
#
# **Next.** We have six methods, and our impressions of them. Which is best? Notebook 6 measures.
