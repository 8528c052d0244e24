"""ONNX export, verified in ONNX Runtime before the file is moved to its final path."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime
import torch

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import reserve_temporary_path
from sim2real_lib.models.translator import Translator

TOLERANCE = 1e-3  # a quarter of one uint8 level
VERIFICATION_SHAPES = [(1, 3, 375, 1242), (3, 3, 17, 9)]
METADATA = {"layout": "NCHW", "channels": "RGB", "range": "[0, 1]", "dtype": "float32"}


def export_onnx(translator: Translator, path: Path) -> float:
    """Write `translator` to `path`; return the maximum absolute error against PyTorch's output."""
    if path.suffix.lower() != ".onnx":
        raise Sim2RealError(f"{path} must end in .onnx.")
    dynamic_axes = {0: "batch", 2: "height", 3: "width"}
    with hide_exporter_warnings(), torch.no_grad():
        try:
            program = torch.onnx.export(
                translator,
                (torch.rand(2, 3, 50, 70),),
                input_names=["input"],
                output_names=["output"],
                dynamic_shapes=(dynamic_axes,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Sim2RealError(f"This model cannot be exported: {cause}") from error
    assert program is not None
    program.model.metadata_props.update(METADATA)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths

    with reserve_temporary_path(path) as directory:
        directory.mkdir()
        temporary_path = directory / path.name
        program.save(temporary_path)  # weights over 2 GB go into <name>.data in the same directory
        max_error = measure_export_error(translator, temporary_path)
        if not max_error <= TOLERANCE:
            raise Sim2RealError(
                f"ONNX Runtime's output differs from PyTorch's by {max_error:.2g} "
                f"(tolerance {TOLERANCE}). Nothing was written."
            )
        for file in sorted(directory.iterdir(), reverse=True):  # the .data file first
            file.replace(path.with_name(file.name))
    return max_error


@contextmanager
def hide_exporter_warnings() -> Iterator[None]:
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_logger.setLevel(previous_level)


@torch.no_grad()
def measure_export_error(translator: Translator, path: Path) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for shape in VERIFICATION_SHAPES:
        x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        (y,) = session.run(None, {"input": x.numpy()})
        errors.append((torch.from_numpy(y) - translator(x)).abs().max())
    return torch.stack(errors).max().item()
