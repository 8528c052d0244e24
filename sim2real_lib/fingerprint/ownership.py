"""Which code is first-party, and so followed by a fingerprint instead of only named."""

import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType


def is_first_party(module_name: str | None) -> bool:
    """Whether a module is part of this library, a notebook, or a user's own code."""
    if not module_name or module_name.partition(".")[0] in ("__main__", "sim2real_lib"):
        return True
    if module_name not in sys.modules:  # loaded from a path, or created by `exec`
        return True
    path = getattr(sys.modules[module_name], "__file__", None)
    return path is not None and not path.startswith(get_library_directories())


@cache
def get_library_directories() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def import_first_party(module_name: str) -> ModuleType | None:
    with suppress(ImportError):
        module = import_module(module_name)
        return module if is_first_party(module_name) else None
    return None
