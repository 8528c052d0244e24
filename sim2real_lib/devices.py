"""The device, its precision, the distributed state, and process-wide configuration."""

import ctypes
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache

import torch
from accelerate import PartialState
from tqdm import tqdm

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.settings import Precision

DEVICE_VARIABLE = "ACCELERATE_TORCH_DEVICE"  # Accelerate's own, which notebook kernels inherit
# Set by `sim2real report`, whose notebooks log to a terminal and are saved for the article.
BATCH_MODE_VARIABLE = "SIM2REAL_UNATTENDED"


@cache
def configure_process() -> None:
    """Install the log handler, and tune the allocator. Entry points call this; imports never do."""
    logger = logging.getLogger("sim2real_lib")
    logger.addHandler(StatusHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # timm warns about the unused classifier weights of a network loaded for its features.
    logging.getLogger("timm").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # read_image has a lower one

    # glibc returns each large tensor's memory to the system, and the next tensor faults it in
    # again page by page, which can take a third of a step. Keep up to 2 GB for reuse instead.
    if platform.libc_ver()[0] == "glibc" and os.environ.get("SIM2REAL_KEEP_MEMORY") != "0":
        M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


def release_cached_memory() -> None:
    """Return the freed memory that the allocators keep for reuse: gigabytes, after stage 4."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()


class StatusHandler(logging.Handler):
    """Writes the main process's log lines above any progress bar, or into the notebook cell."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            stream = sys.stdout if is_interactive_notebook() else sys.__stderr__
            tqdm.write(self.format(record), file=stream)


def is_interactive_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and BATCH_MODE_VARIABLE not in os.environ


def get_distributed_state() -> PartialState:
    """Return this process's device and, under torchrun, its rank and the process count."""
    return create_distributed_state(os.environ.get(DEVICE_VARIABLE))


@cache  # called several times in each step
def create_distributed_state(requested_device: str | None) -> PartialState:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator:
        indices = range(torch.accelerator.device_count())
        available += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    device = requested_device or available[-1]
    if device not in available:
        raise Sim2RealError(f"There is no device {device!r} here, only {', '.join(available)}.")
    if "LOCAL_RANK" in os.environ and device != "cpu":
        os.environ.pop(DEVICE_VARIABLE, None)  # otherwise every rank would use that one GPU
    # The other ranks wait for the main process, which may be downloading the data.
    state = PartialState(cpu=device == "cpu", timeout=timedelta(hours=12))
    if state.device.type == "cuda" and torch.version.cuda:
        require_cuda_kernels(state.device)
        if state.device.index is not None:  # streams and seeds refer to the current device
            torch.cuda.set_device(state.device)
    return state


def require_cuda_kernels(device: torch.device) -> None:
    """Refuse a GPU for which the installed torch has neither machine code nor PTX."""
    major, minor = torch.cuda.get_device_capability(device)
    architectures = torch.cuda.get_arch_list()
    for kind, *version in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        built_for = tuple(map(int, version))
        # Machine code (sm) runs within its major version, and PTX (compute) on any later GPU.
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return
    raise Sim2RealError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
        f"(sm_{major}{minor}), only for {', '.join(architectures)}. Install a build of torch for "
        "this GPU (see https://pytorch.org/get-started/locally/), or use --device cpu."
    )


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{model}, {torch.get_num_threads()}-thread CPU"
    else:
        name = f"{platform.machine()}, {device.type}"
    process_count = get_distributed_state().num_processes
    return name + (f" x {process_count} processes" if process_count > 1 else "")


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware supports it natively. Emulated, it is slower than fp32."""
    if precision == "auto":
        if device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def enable_autocast(dtype: torch.dtype, device: torch.device) -> AbstractContextManager:
    """Run convolutions and matrix products in `dtype`. Trainable weights stay in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` visits every backend, which is slow."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def handle_out_of_memory(message: str) -> Iterator[None]:
    """Turn an allocation failure into a Sim2RealError with `message`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
            raise Sim2RealError(message) from error
        raise
