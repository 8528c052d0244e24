"""Training the segmenter with which the studies evaluate translations."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from sim2real_lib.data.classes import CLASSES, IGNORED
from sim2real_lib.devices import enable_autocast
from sim2real_lib.images import to_float
from sim2real_lib.models.segmenter import Segmenter

BATCH_SIZE = 4
CROP_SIZE = 128, 192


def build_segmenter(device: torch.device, class_count: int) -> Segmenter:
    return Segmenter(class_count).to(device).to(memory_format=torch.channels_last)


def train_segmenter(
    frames: Tensor,
    labels: Tensor,
    step_count: int,
    seed: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    augment_style: bool = False,
    class_count: int = len(CLASSES),
) -> Segmenter:
    """Train on uint8 `frames` (N, 3, H, W) and class indices `labels` (N, H, W).

    `seed` alone fixes the weights, batches and crops, so two training sets differ only in their
    pixels. `augment_style` adds colour jitter and blur, which move no edge.
    """
    torch.manual_seed(seed)
    segmenter = build_segmenter(device, class_count)
    optimizer = torch.optim.AdamW(segmenter.parameters(), 1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    crop_size = tuple(map(min, CROP_SIZE, labels.shape[1:], strict=True))
    geometric_transform = v2.Compose([v2.RandomCrop(crop_size), v2.RandomHorizontalFlip()])
    style_transform = v2.Compose(
        [v2.ColorJitter(0.5, 0.5, 0.7, 0.1), v2.RandomApply([v2.GaussianBlur(5, (0.1, 1.2))])]
    )
    for indices in torch.randint(len(frames), (step_count, BATCH_SIZE)):
        samples = [geometric_transform(torch.cat([frames[i], labels[i, None]])) for i in indices]
        x, target = torch.stack(samples).to(device).split([3, 1], dim=1)
        x = torch.stack([*map(style_transform, to_float(x))]) if augment_style else to_float(x)
        with enable_autocast(dtype, device):
            logits = segmenter(x.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        # The mean is over all pixels, because a batch may have no labelled ones.
        losses = cross_entropy(logits, target[:, 0].long(), ignore_index=IGNORED, reduction="none")
        losses.mean().backward()
        optimizer.step()
        scheduler.step()
    return segmenter.eval()
