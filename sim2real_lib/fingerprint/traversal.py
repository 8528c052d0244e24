"""Traversal of live objects into a flat dict, from a path such as `objective.l1_weight` to a value.

A global of first-party code (the library, a notebook cell, a user's module) has the path
`code.<module>:<name>`. Third-party functions and classes are recorded by name.
"""

import copyreg
import hashlib
import mmap
import pickle
from contextlib import suppress
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from sim2real_lib.files import hash_values
from sim2real_lib.fingerprint.ownership import import_first_party, is_first_party
from sim2real_lib.fingerprint.syntax import FunctionSyntax, read_function_syntax
from sim2real_lib.fingerprint.tensors import Entry, summarize_tensor

type Fingerprint = dict[str, Entry]

CODE_PREFIX = "code."
UNVERIFIABLE = "cannot be checked for changes: "
# Keys and attributes that do not affect training. `fit` sets the mode of every network, and Hugging
# Face models record where they were loaded from and, in arbitrary order, their default options.
IGNORED_MODULE_ATTRIBUTES = frozenset({"training", "name_or_path", "_compiled_call_impl"})
IGNORED_KEYS = frozenset({"_name_or_path", "_use_default_values", "_diffusers_version"})
IGNORED_CLASS_MEMBERS = frozenset({"__annotate__", "__annotate_func__", "_abc_impl"})


class Traversal:
    def __init__(self, base_directory: Path | None = None, is_exact: bool = False) -> None:
        """Paths below `base_directory` are recorded relative to it, so that it can be moved.

        With `is_exact`, floating-point tensors are hashed too, and so compare without a tolerance.
        """
        self.base_directory, self.is_exact = base_directory and base_directory.resolve(), is_exact
        self.entries: Fingerprint = {}
        self.visited: dict[int, tuple[str, object]] = {}  # holding an object keeps its id unique
        self.namespaces: dict[str, tuple[dict[str, Any], str]] = {}  # of each global, by its path
        self.classes: dict[type, str] = {}

    def visit_roots(self, roots: dict[str, object]) -> Fingerprint:
        """Record the named `roots`, then every global that their code reaches."""
        for name, value in roots.items():
            self.visit_value(name, value)
        while pending := [path for path in self.namespaces if path not in self.entries]:
            for path in pending:
                # A global's entries must not depend on what was visited before it.
                self.visited, (namespace, name) = {}, self.namespaces[path]
                self.visit_value(path, namespace[name])
        return self.entries

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        if name in namespace:
            path = f"{CODE_PREFIX}{namespace.get('__name__', '__main__')}:{name}"
            self.namespaces.setdefault(path, (namespace, name))

    def visit_value(self, path: str, value: Any) -> None:
        if is_plain_value(value):
            self.entries[path] = truncate_text(repr(value))
        elif isinstance(value, type):
            self.entries[path] = self.describe_class(value)
        elif id(value) in self.visited:
            self.entries[path] = f"the same object as {self.visited[id(value)][0]}"
        else:
            self.visited[id(value)] = path, value
            self.entries[path] = self.describe_object(path, value)

    def visit_items(self, path: str, items: dict[Any, Any]) -> str:
        """Visit each value under its key. Return a hash of the order of the keys."""
        items = {k: v for k, v in items.items() if not (type(k) is str and k in IGNORED_KEYS)}
        names = []
        for index, (key, value) in enumerate(items.items()):
            if type(key) is not str:
                self.visit_value(f"{path}.keys.{index}", key)
            names.append(key if type(key) is str and "." not in key else f"[{index}]")
            self.visit_value(f"{path}.{names[-1]}", value)
        return hash_values([key if type(key) is str else None for key in items])

    def describe_object(self, path: str, value: Any) -> Entry:
        match value:
            case Tensor():
                return self.describe_tensor(value)
            case _ if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f":
                return self.describe_tensor(torch.from_numpy(np.array(value, np.float64)))
            case Path():
                value, base = value.resolve(), self.base_directory
                return str(
                    value.relative_to(base) if base and value.is_relative_to(base) else value
                )
            case mmap.mmap():
                return f"mmap {hashlib.sha256(value).hexdigest()[:16]}"
            case ModuleType():
                return f"module {value.__name__}"
            case _ if type(value) in (list, tuple):
                self.visit_items(path, {str(index): item for index, item in enumerate(value)})
                return f"{len(value)} items"
            case _ if type(value) in (dict, MappingProxyType):
                return f"keys {self.visit_items(path, value)}"
            case set() | frozenset():  # whose order differs between processes
                self.visit_value(f"{path}.items", sorted(value, key=repr))
            case staticmethod() | classmethod():
                self.visit_value(f"{path}.function", value.__func__)
            case property():
                self.visit_items(path, {"getter": value.fget, "setter": value.fset})
            case cached_property():
                self.visit_value(f"{path}.function", value.func)
            case MethodType():
                self.visit_items(path, {"function": value.__func__, "self": value.__self__})
            case FunctionType():
                return self.describe_function(path, value)
            case nn.Module():
                return self.describe_network(path, value)
            case BaseModel():
                self.visit_items(path, dict(value))
            case _ if is_library_wrapper(value):
                self.visit_value(f"{path}.wrapped", value.__wrapped__)
            case _:
                return self.describe_reduction(path, value)
        return self.describe_class(type(value))

    def describe_tensor(self, tensor: Tensor) -> Entry:
        return summarize_tensor(tensor, self.is_exact)

    def describe_network(self, path: str, network: nn.Module) -> str:
        attributes = dict(vars(network))
        for group in ("_parameters", "_buffers", "_modules"):
            attributes |= attributes.pop(group)
        is_library_layer = not is_first_party(type(network).__module__)
        for name, value in attributes.items():
            is_unset = value is None or (isinstance(value, dict | set) and not value)
            if is_unset and (
                is_library_layer or name in nn.Module.__annotations__ or "_hook" in name
            ):
                continue
            if "_hooks" in name and isinstance(value, dict):  # keyed by a process-wide counter
                value = list(value.values())
            if name not in IGNORED_MODULE_ATTRIBUTES:
                self.visit_value(f"{path}.{name}", value)
        order = f", submodules {hash_values(*network._modules)}" if network._modules else ""
        return self.describe_class(type(network)) + order

    def describe_reduction(self, path: str, value: object) -> str:
        """Describe any other object by the recipe from which `copy.deepcopy` would rebuild it."""
        name = self.describe_class(type(value))
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(4)
        except TypeError, ValueError, RuntimeError, pickle.PicklingError:
            if type(value).__module__ == "builtins" and hasattr(value, "__name__"):
                return f"{name} {value.__name__}"  # a descriptor of a class
            return f"{UNVERIFIABLE}a {name} has no readable state"
        if isinstance(reduction, str):  # a global of its module, such as torch.float32
            return f"{getattr(value, '__module__', name)}.{reduction}"
        constructor, arguments, state, items, pairs, *_ = *reduction, None, None, None
        if getattr(constructor, "__module__", None) != "copyreg" and constructor is not type(value):
            self.visit_value(f"{path}.<constructor>", constructor)
        parts = {
            "<arguments>": [argument for argument in arguments if argument is not type(value)],
            "<items>": list(items or ()),
            "<pairs>": dict(pairs or ()),
        }
        parts = {key: part for key, part in parts.items() if part}
        if state is not None:
            parts |= state if type(state) is dict else {"<state>": state}
        self.visit_items(path, parts)
        return name

    def describe_class(self, cls: type) -> str:
        """Return the qualified name. The members of a first-party class are visited once."""
        name = f"{cls.__module__}.{cls.__qualname__}"
        if is_first_party(cls.__module__) and cls not in self.classes:
            path = f"{CODE_PREFIX}{cls.__module__}:{cls.__qualname__}"
            # A cell that runs twice leaves two classes of one name.
            count = sum(other.partition("#")[0] == path for other in self.classes.values())
            path = self.classes[cls] = f"{path}#{count}" if count else path
            outer_visited, self.visited = self.visited, {}
            self.visit_value(f"{path}.<bases>", list(cls.__bases__))
            for member_name, member in vars(cls).items():
                if is_behavior(member_name, member):
                    self.visit_value(f"{path}.{member_name}", member)
            self.visited = outer_visited
        return name

    def read_syntax(self, function: FunctionType) -> FunctionSyntax | None:
        return read_function_syntax(function)

    def describe_function(self, path: str, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        name = f"{namespace.get('__name__', '__main__')}.{code.co_qualname}"
        is_generated = code.co_qualname.startswith("__create_fn__") or "_tuple_new" in namespace
        is_own_code = is_first_party(namespace.get("__name__")) and not is_generated
        # A decorator sets __wrapped__. A library's other function attributes are its own caches.
        values = {k: v for k, v in vars(function).items() if is_own_code or k == "__wrapped__"}
        if is_own_code or not (is_generated or "__wrapped__" in values):
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # an unassigned cell
                    values[variable] = cell.cell_contents
        if is_own_code or is_generated:
            defaults = {"<defaults>": function.__defaults__, "<keywords>": function.__kwdefaults__}
            values |= {key: value for key, value in defaults.items() if value}
        self.visit_items(path, values)
        if not is_own_code:
            return "generated method" if is_generated else name
        if (syntax := self.read_syntax(function)) is None:
            return f"{UNVERIFIABLE}{name} has no source"

        if code.co_qualname == code.co_name:  # so that `list_code_changes` can find it again
            self.add_global(namespace, code.co_name)
        referenced = [namespace.get(global_name) for global_name in syntax.global_names]
        for global_name in syntax.global_names:
            self.add_global(namespace, global_name)
        for module_name, imported_name in syntax.imports:
            if module := import_first_party(
                resolve_name(module_name, namespace.get("__package__"))
            ):
                self.add_global(vars(module), imported_name)
                referenced.append(vars(module).get(imported_name))
        referenced += [*map(import_first_party, syntax.imported_modules), *values.values()]
        for module in referenced:  # the list grows with the submodules that attributes name
            if isinstance(module, ModuleType) and is_first_party(module.__name__):
                for attribute in syntax.attribute_names:
                    self.add_global(vars(module), attribute)
                    member = vars(module).get(attribute)
                    if isinstance(member, ModuleType) and all(member is not m for m in referenced):
                        referenced.append(member)
        return f"{name} {syntax.hash}"


def is_library_wrapper(value: object) -> bool:
    """Whether `value` is the result of a third-party decorator, such as functools.cache."""
    is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
    return is_wrapper and not is_first_party(type(value).__module__)


def is_plain_value(value: object) -> bool:
    """Whether `repr(value)` is complete and deterministic."""
    if type(value) in (list, tuple):
        return all(map(is_plain_value, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, complex, str, bytes)


def is_behavior(name: str, member: object) -> bool:
    """Whether a class member affects instances, unlike `__doc__` or `__firstlineno__`."""
    if name.startswith("__") and name.endswith("__") and name != "__match_args__":
        is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
        return (is_method or hasattr(member, "__wrapped__")) and name not in IGNORED_CLASS_MEMBERS
    return name not in IGNORED_CLASS_MEMBERS and type(member).__name__ != "_tuplegetter"


def truncate_text(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:60]}... {hash_values(text)}"
