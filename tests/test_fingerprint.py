"""The fingerprint alone, on a user's module that each test writes, edits and imports again."""

import importlib.util
import itertools
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.fingerprint import (
    compute_cache_key,
    compute_fingerprint,
    hash_user_modules,
    list_changes,
    list_code_changes,
    list_edited_files,
)

SOURCE = '''
import functools
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

SCALE = 2
UNUSED = 3


class Mode(Enum):
    FAST = 1
    SLOW = 2


class Pair(NamedTuple):
    first: int
    second: int = 5


@functools.cache
def get_gain():
    return 0.5


@torch.no_grad()
def add_offset(x, offset=1):
    """A docstring."""
    total: float = x + offset  # a comment
    return total.mean(dim=1)


def build_closure(factor):
    return lambda x: factor * x


class Base(torch.nn.Module):
    def __len__(self):
        return 10


class Network(Base):
    def __init__(self):
        super().__init__()
        self._private = 0.25
        self.register_buffer("weights", torch.tensor([1.0, 0.0, 0.0]))
        self.register_forward_hook(lambda module, inputs, output: output + 11)

    @property
    def width(self):
        return 16

    def __getitem__(self, index):
        return Pair(index + 1)


@dataclass
class Objective:
    network: Network
    options: dict

    def __call__(self, x):
        return SCALE * get_gain() * add_offset(self.network(x))


objective = Objective(
    Network(),
    {
        "path": Path("/data/a.txt"),
        "slice": slice(0, 4),
        "scalar": np.float32(0.125),
        "array": np.array([3, 4]),
        "closure": build_closure(7),
        "partial": functools.partial(torch.clamp, max=9),
        "mode": Mode.FAST,
        "pattern": re.compile("abc"),
        "set": {"p", "q"},
        "dtype": torch.float16,
        "rate": 1.0000001,
        "generator": np.random.default_rng(12),
    },
)
'''


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    numbers = itertools.count()

    def import_module(source):
        (path := tmp_path / f"version_{next(numbers)}.py").write_text(source)
        spec = importlib.util.spec_from_file_location("user_code", path)
        monkeypatch.setitem(
            sys.modules, "user_code", module := importlib.util.module_from_spec(spec)
        )
        spec.loader.exec_module(module)
        return module

    return import_module


def list_edit_changes(import_source, old, new):
    assert old in SOURCE
    stored = compute_fingerprint({"objective": import_source(SOURCE).objective})
    edited = import_source(SOURCE.replace(old, new))
    return list_changes(stored, compute_fingerprint({"objective": edited.objective}))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("index + 1", "index + 2", "user_code.Network.__getitem__: edited"),
        ("return 10", "return 11", "user_code.Base.__len__: edited"),
        ("return 16", "return 17", "user_code.Network.width: edited"),
        ("return 0.5", "return 0.6", "user_code.get_gain: edited"),
        ("dim=1", "axis=1", "user_code.add_offset: edited"),
        ("offset=1", "offset=2", "add_offset"),
        ("output + 11", "output + 12", "<lambda>: edited"),
        ("second: int = 5", "second: int = 6", "user_code:Pair"),
        ("SCALE = 2", "SCALE = 3", "code.user_code:SCALE: 2 -> 3"),
        ("0.25", "0.75", "objective.network._private: 0.25 -> 0.75"),
        ("[1.0, 0.0, 0.0]", "[0.0, 0.0, 1.0]", "objective.network.weights: other values"),
        ("a.txt", "b.txt", "objective.options.path: /data/a.txt -> /data/b.txt"),
        ("slice(0, 4)", "slice(0, 5)", "objective.options.slice"),
        ("0.125", "0.126", "objective.options.scalar"),
        ("[3, 4]", "[4, 3]", "objective.options.array"),
        ("closure(7)", "closure(8)", "objective.options.closure.factor: 7 -> 8"),
        ("max=9", "max=8", "objective.options.partial"),
        ("torch.clamp", "torch.clip", "objective.options.partial"),
        ("Mode.FAST", "Mode.SLOW", "objective.options.mode"),
        ("abc", "abd", "objective.options.pattern"),
        ('"q"', '"r"', "objective.options.set"),
        ("torch.float16", "torch.bfloat16", "torch.float16 -> torch.bfloat16"),
        ("1.0000001", "1.0000002", "objective.options.rate: 1.0000001 -> 1.0000002"),
        ("default_rng(12)", "default_rng(13)", "objective.options.generator"),
    ],
)
def test_an_edit_is_named(import_source, old, new, expected):
    assert expected in list_edit_changes(import_source, old, new)[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another comment\n\n    # on several lines"),
        ('"""A docstring."""', ""),
        ("total: float =", "total ="),
        ("total", "result"),
        ("def get_gain():", "def get_gain() -> float:"),
        ("x + offset", "(\n        x + offset\n    )"),
        ("UNUSED = 3", "UNUSED = 4"),
    ],
)
def test_an_edit_without_effect_is_no_change(import_source, old, new):
    assert list_edit_changes(import_source, old, new) == []


def test_the_syntax_hash_is_the_same_on_every_python_version(import_source):
    """The expected value is from Python 3.12, 3.14 and 3.15."""
    module = import_source(
        "def f(x, *, y=[1]):\n    z = [i for i in x[1:]]\n    return f'{z!r}', y\n"
    )
    assert compute_fingerprint({"f": module.f})["f"] == "user_code.f a0ad42c5610442ab"


@given(st.integers(1, 200_000), st.integers(0, 999))
def test_a_tensor_tolerates_rounding_but_not_a_changed_or_moved_element(count, seed):
    generator = torch.Generator().manual_seed(seed)
    tensor = torch.randn(count + 1, generator=generator)
    stored = compute_fingerprint({"t": tensor})
    rounded = tensor.nextafter(torch.randn(count + 1, generator=generator))
    changed = tensor.clone()
    changed[seed % count] += 0.1
    assert not list_changes(stored, compute_fingerprint({"t": rounded}))
    for other in (changed, tensor.roll(1)):
        assert list_changes(stored, compute_fingerprint({"t": other})) == ["t: other values"]
    assert (
        compute_cache_key(tensor) == compute_cache_key(tensor.clone()) != compute_cache_key(rounded)
    )


def test_lambdas_on_one_line_differ(import_source):
    functions = import_source("f = [lambda d: d.abs(), lambda d: d.square(), lambda: 1]\n").f
    nested = import_source("f = lambda a: lambda b: a + b\n").f
    entries = [compute_fingerprint({"f": f})["f"] for f in (*functions, nested, nested(1))]
    assert len({entry.split()[1] for entry in entries}) == 5


def test_a_users_file_is_rechecked_without_importing_it(import_source, tmp_path):
    hashes = hash_user_modules(compute_fingerprint({"objective": import_source(SOURCE).objective}))
    (path := tmp_path / "version_0.py").write_text(f"# a comment\n{SOURCE}")
    assert list_edited_files(hashes) == []
    path.write_text(SOURCE.replace("return 0.5", "return 0.6"))
    assert list_edited_files(hashes) == [f"{path}: edited"]


def test_a_cache_on_a_library_function_is_no_change(monkeypatch):
    stored = compute_fingerprint({"f": torch.nn.functional.relu})
    monkeypatch.setattr(torch.nn.functional.relu, "cached_result", 1, raising=False)
    assert compute_fingerprint({"f": torch.nn.functional.relu}) == stored


def test_a_function_without_source_is_never_reused():
    exec("def compute_loss(x):\n    return x", namespace := {"__name__": "__main__"})
    roots = {"loss": namespace["compute_loss"]}
    (change,) = list_changes(compute_fingerprint(roots), compute_fingerprint(roots))
    assert "__main__.compute_loss has no source" in change
    assert compute_cache_key(roots) != compute_cache_key(roots)


def test_a_file_edited_after_its_import_asks_for_a_restart_unless_only_comments_changed(
    import_source, tmp_path
):
    module, path = import_source(SOURCE), tmp_path / "version_0.py"
    stored = compute_fingerprint({"objective": module.objective})
    path.write_text(f"# a new first line\n{SOURCE}")
    assert compute_fingerprint({"objective": module.objective}) == stored
    path.write_text(SOURCE.replace("return 0.5", "return 0.6"))
    with pytest.raises(Sim2RealError, match=r"version_0\.py was edited.*get_gain\. Restart"):
        compute_fingerprint({"objective": module.objective})


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("# a comment", "", None),
        ("return 0.5", "return 0.6", "user_code.get_gain: edited"),
        ("SCALE = 2", "SCALE = 3", "SCALE: 2 -> 3"),
        ("__len__", "__neg__", "Base.__neg__: added"),
    ],
)
def test_stored_code_is_rechecked_without_its_objects(import_source, tmp_path, old, new, expected):
    stored = compute_fingerprint({"objective": import_source(SOURCE).objective})
    import_source(SOURCE.replace(old, new))
    changes = list_code_changes(stored, tmp_path)
    assert expected in changes[0] if expected else not changes
