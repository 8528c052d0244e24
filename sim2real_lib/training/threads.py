"""Limiting torch's CPU threads to the cores that other processes leave idle.

OpenMP threads spin at the end of every operator until all have arrived. If one of them has lost its
core to another process, each operator waits for a scheduler time slice, and training is about 100
times slower. On an idle CPU the thread count never changes, so results stay reproducible.
"""

import logging
import os
import time
from collections import deque
from typing import Self

import psutil
import torch

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 1.0  # over which the load of other processes is averaged
BUSY_WINDOW_COUNT = 3  # in a row, so that a system daemon's short burst changes nothing
IDLE_FIELDS = ("idle", "iowait", "steal", "guest", "guest_nice")  # guest time is also user time


class ThreadLimiter:
    """A context manager. It does nothing on a GPU, or if OMP_NUM_THREADS fixes the thread count."""

    def __init__(self, device: torch.device) -> None:
        self.max_count = torch.get_num_threads()
        is_fixed = "OMP_NUM_THREADS" in os.environ or self.max_count == 1
        self.is_enabled = device.type == "cpu" and not is_fixed
        has_affinity = hasattr(os, "sched_getaffinity")
        self.cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))

    def __enter__(self) -> Self:
        self.idle_counts = deque([self.max_count], BUSY_WINDOW_COUNT)  # of the latest windows
        if self.is_enabled:  # a short sample, and full windows only while they show load
            self.start_window()
            time.sleep(0.05)
            if self.count_idle_cores() < self.max_count:
                for _ in range(BUSY_WINDOW_COUNT):
                    time.sleep(WINDOW_SECONDS)
                    self.update_thread_count()
                    if self.idle_counts[-1] >= self.max_count:
                        break
        return self

    def __exit__(self, *exception: object) -> None:
        if self.is_enabled:
            torch.set_num_threads(self.max_count)

    def update_thread_count(self) -> None:
        if self.is_enabled and time.monotonic() >= self.start_time + WINDOW_SECONDS:
            self.idle_counts.append(self.count_idle_cores())
            count = max(1, min(self.max_count, max(self.idle_counts)))
            if count < torch.get_num_threads() == self.max_count:
                logger.info(f"The CPU is busy, so we use {count} of {self.max_count} threads.")
            torch.set_num_threads(count)
            self.start_window()

    def start_window(self) -> None:
        self.start_time, self.start_seconds = time.monotonic(), self.measure_foreign_seconds()

    def count_idle_cores(self) -> int:
        busy_seconds = self.measure_foreign_seconds() - self.start_seconds
        return round(len(self.cores) - busy_seconds / (time.monotonic() - self.start_time))

    def measure_foreign_seconds(self) -> float:
        """Return the CPU time that other processes have used on our cores, plus a constant."""
        busy_seconds = sum(
            seconds
            for core, times in enumerate(psutil.cpu_times(percpu=True))
            for name, seconds in times._asdict().items()
            if core in self.cores and name not in IDLE_FIELDS
        )
        return busy_seconds - time.process_time()
