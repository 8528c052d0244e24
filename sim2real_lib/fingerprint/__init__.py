"""The key of every run and cache: live values, and the syntax trees of the code that they reach."""

from sim2real_lib.fingerprint.comparison import (
    compute_cache_key,
    compute_fingerprint,
    hash_user_modules,
    list_changes,
    list_code_changes,
    list_edited_files,
)
from sim2real_lib.fingerprint.traversal import Fingerprint

__all__ = [
    "Fingerprint",
    "compute_cache_key",
    "compute_fingerprint",
    "hash_user_modules",
    "list_changes",
    "list_code_changes",
    "list_edited_files",
]
