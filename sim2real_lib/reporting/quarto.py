"""Locate and run Quarto, and check its output: it exits with 0 on many broken references."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sim2real_lib.errors import Sim2RealError


def find_quarto_command() -> list[str]:
    """Return the arguments that start Quarto, preferring the one in this Python environment."""
    executable = shutil.which("quarto", path=Path(sys.executable).parent) or shutil.which("quarto")
    if not executable:
        raise Sim2RealError(
            "Quarto, which renders the article, is not on the PATH. "
            "Install it: pip install quarto-cli"
        )
    prefix = Path(executable).resolve().parents[1]
    if (prefix / "etc/conda/activate.d/quarto.sh").exists():
        # conda-forge's build locates its components through variables that activation sets.
        activate = 'for script in "$0"/etc/conda/activate.d/*.sh; do . "$script"; done'
        script = f'export CONDA_PREFIX="$0"; {activate}; exec "$0/bin/quarto" "$@"'
        return ["bash", "-c", script, str(prefix)]
    return [executable]


def render_project(project_directory: Path) -> Path:
    """Render a Quarto project and return its site directory. A warning counts as an error."""
    process = subprocess.run(
        [*find_quarto_command(), "render"],
        cwd=project_directory,
        env=os.environ | {"QUARTO_PYTHON": sys.executable, "NO_COLOR": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        raise Sim2RealError(f"Quarto could not render the article:\n{process.stdout[-2000:]}")
    site_directory = project_directory / "site"
    errors = [line for line in process.stdout.splitlines() if "WARN" in line]
    for page_path in sorted(site_directory.rglob("*.html")):
        errors += find_broken_links(page_path)
    if errors:
        raise Sim2RealError("\n  ".join(["The rendered article has errors:", *errors]))
    return site_directory


def find_broken_links(page_path: Path) -> list[str]:
    """Return a message for each unresolved variable, cross-reference, link or image of a page."""
    html = re.sub(r"(?s)<script\b.*?</script>", "", page_path.read_text(encoding="utf-8"))
    element_ids = set(re.findall(r' id="([^"]+)"', html))
    errors = re.findall(r"<strong>(\?(?:var:|@)[^<]+)", html)
    for link in re.findall(r'<(?:a [^>]*href|img [^>]*src)="(?!https?:|data:)([^"]+)"', html):
        is_anchor = link.startswith("#")
        if not (
            link.lstrip("#/") in element_ids if is_anchor else (page_path.parent / link).exists()
        ):
            errors.append(f"the link target {link} does not exist")
    return [f"{page_path.name}: {error}" for error in errors]
