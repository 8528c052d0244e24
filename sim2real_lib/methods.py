"""The method registry, in the order of the article. A new method is a row here and a builder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    title: str
    color: str  # from the Okabe-Ito palette, which is colour-blind safe
    objective: str  # a short description, for captions
    builder: str  # "module:function", imported on demand: only stage 4 needs diffusers
    section: str | None = None  # the table of the profile that the builder reads
    prerequisite: str | None = None  # the builder of the backbone, if `section` names the miniature
    requires_pairs: bool = False
    is_learned: bool = True
    trains_on_vgg: bool = False  # which biases its LPIPS in its favour
    companion: bool = False  # trained by `make studies`, and not one of the four stages


RECIPES = "sim2real_lib.training.recipes"
METHODS = {
    "identity": Method(
        "Identity",
        "#808080",
        "none",
        f"{RECIPES}.baselines:build_identity_recipe",
        is_learned=False,
    ),
    "color": Method(
        "Colour curves",
        "#56B4E9",
        "match histograms",
        f"{RECIPES}.baselines:build_color_recipe",
        is_learned=False,
    ),
    "unet": Method(
        "U-Net",
        "#0072B2",
        "L1",
        f"{RECIPES}.paired:build_unet_recipe",
        section="paired",
        requires_pairs=True,
    ),
    "pix2pix": Method(
        "Pix2Pix",
        "#E69F00",
        "conditional GAN + L1",
        f"{RECIPES}.paired:build_pix2pix_recipe",
        section="paired",
        requires_pairs=True,
    ),
    "transformer": Method(
        "Transformer",
        "#009E73",
        "L1",
        f"{RECIPES}.paired:build_transformer_recipe",
        section="paired",
        requires_pairs=True,
    ),
    "turbo": Method(
        "Turbo",
        "#CC79A7",
        "cycle + identity + adversarial",
        f"{RECIPES}.turbo:build_turbo_recipe",
        section="turbo",
        prerequisite=f"{RECIPES}.turbo:build_miniature_recipe",
        trains_on_vgg=True,
    ),
    "realtime": Method(
        "Real time",
        "#D55E00",
        "adversarial + Chamfer distance",
        f"{RECIPES}.realtime:build_realtime_recipe",
        section="realtime",
        companion=True,
    ),
}
