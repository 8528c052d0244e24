import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from sim2real_lib.losses.pix2pix import Pix2Pix
from sim2real_lib.models.color import ColorCurves
from sim2real_lib.models.discriminators import PatchGAN
from sim2real_lib.models.transformer import TransformerUNet
from sim2real_lib.models.translator import Identity
from sim2real_lib.models.unet import UNet


def count_parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def test_parameter_counts_are_the_experiments():
    assert count_parameters(UNet()) == 1_941_139
    assert count_parameters(TransformerUNet()) == pytest.approx(1_941_139, rel=0.05)


@pytest.mark.parametrize("build", [ColorCurves, lambda: UNet(4), lambda: TransformerUNet(4)])
@given(height=st.integers(1, 40), width=st.integers(1, 40))
def test_any_size_is_preserved_in_range_and_independent_of_the_batch(build, height, width):
    torch.manual_seed(0)
    translator, x = build().eval(), torch.rand(2, 3, height, width)
    y = translator(x)
    assert y.shape == x.shape and 0 <= y.min() <= y.max() <= 1
    assert torch.allclose(translator(x[1:]), y[1:], atol=1e-5)


def test_padding_shifts_nothing():
    translator, x = Identity(), torch.rand(1, 3, 17, 9)
    translator.size_multiple = 16
    assert torch.equal(translator(x), x)


def test_only_the_transformer_has_a_global_receptive_field():
    def has_global_receptive_field(translator):
        x = torch.rand(1, 3, 16, 400, requires_grad=True)
        translator.eval()(x)[..., 0].sum().backward()
        return bool(x.grad[..., -100:].any())

    torch.manual_seed(0)
    assert has_global_receptive_field(TransformerUNet()) and not has_global_receptive_field(UNet())


def test_a_patchgan_logit_has_a_receptive_field_of_70_pixels():
    torch.manual_seed(0)
    y = torch.rand(1, 3, 160, 160, requires_grad=True)
    PatchGAN(8).eval()(torch.rand_like(y), y)[0, 0, 9, 9].backward()
    rows, columns = y.grad[0].abs().sum(0).nonzero().T
    assert len(rows.unique()) == len(columns.unique()) == 70


def test_color_curves_recover_a_known_tone_curve_for_each_channel():
    levels = torch.arange(100).view(1, 1, 10, 10).expand(1, 3, 10, 10)
    real = levels * torch.tensor([1, 2, 2]).view(3, 1, 1) + torch.tensor([90, 0, 50]).view(3, 1, 1)
    curves = ColorCurves()
    curves.match(levels.byte(), real.byte().flip(-1))  # pixel positions do not matter
    assert torch.allclose(curves(levels / 255) * 255, real.float(), atol=1e-3)


def test_pix2pix_terms_are_the_cross_entropies_of_the_paper():
    torch.manual_seed(0)
    G, D, (x, y) = UNet(4), PatchGAN(4), torch.rand(2, 2, 3, 32, 32)
    steps = dict(Pix2Pix(G, D, 100)(x, y))
    real, fake = D(x, y), D(x, G(x))
    expected = {
        "discriminator": {"real": bce(real, real * 0 + 1) / 2, "fake": bce(fake, fake * 0) / 2},
        "translator": {"adversarial": bce(fake, fake * 0 + 1), "l1": 100 * (G(x) - y).abs().mean()},
    }
    assert list(steps) == ["discriminator", "translator"]
    torch.testing.assert_close(steps, expected)
    assert steps["discriminator"]["real"].item() == pytest.approx(math.log(2) / 2, abs=0.1)
