"""The frames, labels and translations on which the studies run, at a chosen resolution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.data.classes import CLASSES
from sim2real_lib.data.frames import Frames
from sim2real_lib.data.label_files import find_real_labels, find_synthetic_labels
from sim2real_lib.data.labels import LabelledFrames, read_labelled_frames, read_labels
from sim2real_lib.data.manifest import Split
from sim2real_lib.data.pairing import Frame
from sim2real_lib.evaluation.results import LabelCounts
from sim2real_lib.images import read_resized_images, resize_image
from sim2real_lib.inference import translate_image
from sim2real_lib.models.translator import Translator, translate_frames
from sim2real_lib.training.experiment import Experiment

type Translators = Mapping[str, Sequence[Translator]]  # each method's translators, one per seed


@dataclass
class StudySplit:
    """One split's uint8 frames (N, 3, H, W), labels and translations, all at `size`.

    With `frames`, the translators run on these decoded frames. Without, they run on each file at
    its own resolution and the result is resized, as by `sim2real translate` and then `evaluate`.
    """

    experiment: Experiment
    files: Split
    size: tuple[int, int]
    frames: Frames | None = None

    @cached_property
    def synthetic(self) -> Tensor:
        return self.frames.synthetic if self.frames else self.read_frames(self.files.synthetic)

    @cached_property
    def real(self) -> Tensor:
        return self.frames.real if self.frames else self.read_frames(self.files.real)

    @cached_property
    def annotations(self) -> tuple[list[int], Tensor]:
        """The indices of the synthetic frames that have labels, and those labels (N, H, W)."""
        files, frames = find_synthetic_labels(self.experiment.manifest), self.files.synthetic
        indices = [index for index, frame in enumerate(frames) if frame.path in files.by_frame]
        return indices, read_labels(files, [frames[index].path for index in indices], self.size)

    @property
    def class_names(self) -> list[str]:
        return list(self.experiment.manifest.data_file.classes or CLASSES)

    @property
    def label_counts(self) -> LabelCounts:
        count = len(self.annotations[0])
        return LabelCounts(labelled=count, unlabelled=len(self.files.synthetic) - count)

    def read_frames(self, files: list[Frame]) -> Tensor:
        pixels = read_resized_images([frame.path for frame in files], self.size)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def translate_frames(self, translator: Translator, indices: list[int] | None = None) -> Tensor:
        """Translate the synthetic frames at `indices`, or all of them."""
        device, files = self.experiment.device, self.files.synthetic
        if self.frames:
            synthetic = self.synthetic if indices is None else self.synthetic[indices]
            generated = translate_frames(translator, synthetic, device)
        else:
            files = files if indices is None else [files[index] for index in indices]
            images = (translate_image(translator.to(device), frame.path) for frame in files)
            pixels = np.stack([resize_image(image, self.size) for image in images])
            generated = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        translator.cpu()  # a GPU may not hold every method's translator
        return generated


def open_split(
    experiment: Experiment, split: str, size: tuple[int, int] | None = None
) -> StudySplit:
    """Use the profile's decoded frames, or with `size`, translate the files and resize to it."""
    files = experiment.manifest.splits[split]
    if size:
        return StudySplit(experiment, files, size)
    return StudySplit(experiment, files, experiment.settings.size, experiment.frames[split])


def read_split_labels(experiment: Experiment, split: str) -> tuple[list[int], Tensor]:
    """The indices of the split's synthetic frames that have labels, and those labels."""
    return open_split(experiment, split, experiment.settings.size).annotations


def read_real_labelled_frames(
    experiment: Experiment, directory: str, size: tuple[int, int] | None = None
) -> LabelledFrames | None:
    """Read `directory` or, if it is empty, the data's own labelled frames if there are any."""
    files = find_real_labels(experiment.manifest, directory)
    return read_labelled_frames(files, size or experiment.settings.size) if files else None
