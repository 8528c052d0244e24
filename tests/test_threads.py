from types import SimpleNamespace

import pytest
import torch

from sim2real_lib.training import threads


@pytest.fixture
def machine(monkeypatch):
    """Eight simulated cores, of which other processes use `load`, and a simulated clock."""
    machine = SimpleNamespace(load=0.0, clock=0.0, foreign_seconds=0.0, thread_count=8)

    def advance_clock(seconds):
        machine.clock += seconds
        machine.foreign_seconds += machine.load * seconds

    machine.advance_clock = advance_clock
    clock = SimpleNamespace(sleep=advance_clock, monotonic=lambda: machine.clock)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(
        threads.ThreadLimiter, "measure_foreign_seconds", lambda _: machine.foreign_seconds
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine.thread_count)
    monkeypatch.setattr(torch, "set_num_threads", lambda n: setattr(machine, "thread_count", n))
    return machine


@pytest.mark.parametrize(("load", "expected"), [(0, 8), (0.3, 8), (1, 7), (5.2, 3), (8, 1)])
def test_the_thread_count_starts_at_the_idle_cores_and_is_restored(machine, load, expected):
    machine.load = load
    with threads.ThreadLimiter(torch.device("cpu")):
        assert machine.thread_count == expected
    assert machine.thread_count == 8


def test_the_thread_count_follows_a_sustained_load_and_ignores_a_burst(machine, capfd):
    counts = []
    with threads.ThreadLimiter(torch.device("cpu")) as limiter:
        for machine.load in (0, 6, 6, 0, 6, 6, 6, 6, 0):
            machine.advance_clock(2)
            limiter.update_thread_count()
            counts.append(machine.thread_count)
    assert counts == [8, 8, 8, 8, 8, 8, 2, 2, 8]
    assert capfd.readouterr().err.count("we use 2 of 8 threads") == 1


def test_omp_num_threads_fixes_the_thread_count(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    machine.load = 8
    with threads.ThreadLimiter(torch.device("cpu")):
        assert machine.thread_count == 8
