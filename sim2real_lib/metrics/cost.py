"""A translator's inference cost: parameters, operations and throughput."""

import logging
import time
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sim2real_lib.images import to_float, to_uint8
from sim2real_lib.models.translator import Translator


def measure_inference_cost(
    translator: Translator, frame: Tensor, device: torch.device
) -> dict[str, float]:
    """Measure one uint8 frame (1, 3, H, W) at a time, in fp32, including host-device copies."""
    translator.eval().to(device)

    @torch.no_grad()
    def translate_frame() -> Tensor:
        return to_uint8(translator(to_float(frame.to(device)))).cpu()

    # Imported only here: the import searches for a CUDA compiler, and warns if it finds no GPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    timer = import_module("torch.utils.benchmark").Timer(
        "translate()",
        globals={"translate": translate_frame},
        timer=time.perf_counter,  # the copy to the host synchronizes the device
        num_threads=torch.get_num_threads(),  # the default is one thread
    )
    seconds = timer.blocked_autorange(min_run_time=0.5).median  # after its own warm-up
    return {
        "parameters": sum(parameter.numel() for parameter in translator.parameters()),
        "gflop": count_gflop(translator, to_float(frame.to(device))),
        "fps": 1 / seconds,
    }


def count_gflop(translator: Translator, x: Tensor) -> float:
    """Count convolutions and matrix products, with a multiply-add as two operations."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the counter does not count fused attention
    counter = FlopCounterMode(display=False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            translator(x)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
    return counter.get_total_flops() / 1e9
