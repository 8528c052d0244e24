"""Computing fingerprints, and naming the entries in which two differ."""

import re
import sys
import uuid
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from sim2real_lib.files import hash_values
from sim2real_lib.fingerprint.syntax import hash_source_file
from sim2real_lib.fingerprint.tensors import Entry
from sim2real_lib.fingerprint.traversal import (
    CODE_PREFIX,
    UNVERIFIABLE,
    Fingerprint,
    Traversal,
)

# Relative to a tensor's norm. CPUs differ in the last bits of weights drawn from one seed.
TOLERANCE = 1e-5


def compute_fingerprint(
    roots: dict[str, object], base_directory: Path | None = None
) -> Fingerprint:
    """Describe the named `roots`, and all first-party code that they reach, as a flat dict."""
    return Traversal(base_directory).visit_roots(roots)


def compute_cache_key(*values: object) -> str:
    """Hash `values` and their code exactly. Code without source gives a new key on every call."""
    entries = Traversal(is_exact=True).visit_roots({str(i): v for i, v in enumerate(values)})
    is_reusable = not any(map(is_unverifiable, entries.values()))
    return hash_values(sorted(entries.items()) if is_reusable else uuid.uuid4())


def list_changes(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Describe each differing entry, as in `objective.l1_weight: 30 -> 10`."""
    changes = [
        describe_change(path, stored[path], entry)
        for path, entry in current.items()
        if path in stored and not are_entries_equal(stored[path], entry)
    ]
    changes += [f"{path}: added" for path in current if path not in stored]
    return changes + [f"{path}: removed" for path in stored if path not in current]


def list_code_changes(stored: Fingerprint, base_directory: Path) -> list[str]:
    """Compare the stored code entries with the code of this process, without building a recipe.

    What a cell defined is accepted. `list_edited_files` checks modules that are not imported.
    """
    traversal, roots = Traversal(base_directory), set()
    for path in filter(lambda path: path.startswith(CODE_PREFIX), stored):
        module_name, _, name = path.removeprefix(CODE_PREFIX).partition(":")
        is_library = module_name.partition(".")[0] == "sim2real_lib"
        if is_library or (module_name != "__main__" and module_name in sys.modules):
            roots.add((module_name, name.partition(".")[0].partition("#")[0]))
    for module_name, name in sorted(roots):
        with suppress(ModuleNotFoundError):  # its entries are then reported as removed
            traversal.add_global(vars(import_module(module_name)), name)
    current = traversal.visit_roots({})

    def is_checked(path: str) -> bool:
        module_name, _, name = path.removeprefix(CODE_PREFIX).partition(":")
        parents = [path.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]
        is_from_cell = any(str(stored.get(p)).startswith("__main__.") for p in parents)
        is_local_class = "<locals>" in path or "#" in path
        is_root = (module_name, name.partition(".")[0]) in roots
        return is_root and not is_from_cell and not is_local_class

    # A class that was reached through an instance has entries for its members, and none of its own.
    current = {p: e for p, e in current.items() if p in stored or "." in p.partition(":")[2]}
    return list_changes(*({p: e[p] for p in e if is_checked(p)} for e in (stored, current)))


def hash_user_modules(fingerprint: Fingerprint) -> dict[str, str]:
    """Map the file of each user's module in `fingerprint` to the hash of its syntax tree."""
    paths = (path for path in fingerprint if path.startswith(CODE_PREFIX))
    names = {path.removeprefix(CODE_PREFIX).partition(":")[0] for path in paths} - {"__main__"}
    modules = [sys.modules.get(n) for n in sorted(names) if n.partition(".")[0] != "sim2real_lib"]
    files = filter(None, (getattr(module, "__file__", None) for module in modules))
    return {file: hash_source_file(Path(file)) for file in files if Path(file).is_file()}


def list_edited_files(hashes: dict[str, str]) -> list[str]:
    """Compare the result of `hash_user_modules` with the files that still exist, unimported."""
    paths = (path for path in map(Path, hashes) if path.is_file())
    return [f"{path}: edited" for path in paths if hash_source_file(path) != hashes[str(path)]]


def is_unverifiable(entry: Entry) -> bool:
    return isinstance(entry, str) and entry.startswith(UNVERIFIABLE)


def are_entries_equal(stored: Entry, current: Entry) -> bool:
    if isinstance(stored, str) or isinstance(current, str):
        return stored == current and not is_unverifiable(current)
    (stored_header, stored_product, stored_norm), (header, dot_product, norm) = stored, current
    error = max(abs(dot_product - stored_product), abs(norm - stored_norm))
    return header == stored_header and error <= TOLERANCE * norm


def describe_change(path: str, stored: Entry, current: Entry) -> str:
    if is_unverifiable(current):
        return f"{path} {current}"
    before, after = (entry if isinstance(entry, str) else entry[0] for entry in (stored, current))
    functions = [
        re.fullmatch(r"([\w<>]+\.[\w.<>]+) [0-9a-f]{16}", text) for text in (before, after)
    ]
    if functions[0] and functions[1] and functions[0][1] == functions[1][1]:
        return f"{functions[0][1]}: edited"
    return f"{path}: " + ("other values" if before == after else f"{before} -> {after}")
