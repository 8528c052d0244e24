"""Which version of the code produced a result."""

import subprocess
from importlib.metadata import version

from sim2real_lib.files import CHECKOUT_DIRECTORY


def get_git_revision() -> str:
    if not (CHECKOUT_DIRECTORY / ".git").exists():
        return f"version {version('sim2real')}"
    command = ["git", "-C", str(CHECKOUT_DIRECTORY), "describe", "--always", "--dirty=-modified"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"
