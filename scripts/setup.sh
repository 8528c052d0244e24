#!/bin/sh
# Usage, in the repository root: sh scripts/setup.sh environment|quarto
#
# environment: creates or updates .venv. Its last step writes a checksum of the input files to
#              .venv/.ready, and a .venv without that file is never reused.
# quarto:      installs Quarto into .venv, unless it is there or on PATH.
set -eu
exec >&2 # standard output belongs to the command that make runs next

READY_FILE=.venv/.ready
LOCK_FILE=.venv.lock
PYTHON_VERSION=$(cat .python-version)

exit_with_error() {
  echo "error: $*"
  exit 1
}

has_command() {
  command -v "$1" >/dev/null
}

compute_checksum() {
  cat .python-version environment.yml constraints.txt pyproject.toml | cksum
}

is_up_to_date() {
  [ -f "$READY_FILE" ] && [ "$(cat "$READY_FILE")" = "$(compute_checksum)" ]
}

# Prints major.minor, or "none" if .venv has no interpreter that starts.
get_installed_version() {
  .venv/bin/python -I -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null || echo none
}

find_conda() {
  command -v micromamba || command -v mamba || command -v conda || true
}

# The lock is a symbolic link whose target is the owner's process ID.
acquire_lock() {
  if owner_pid=$(readlink "$LOCK_FILE"); then
    if kill -0 "$owner_pid" 2>/dev/null; then
      exit_with_error "Process $owner_pid is setting up .venv. Wait for it, or remove $LOCK_FILE."
    fi
    rm -f "$LOCK_FILE"
  fi
  ln -s "$$" "$LOCK_FILE"
}

clean_up() {
  [ -z "$bootstrap_directory" ] || rm -rf "$bootstrap_directory"
  if [ ! -f "$READY_FILE" ]; then
    [ "$action" = update ] || rm -rf .venv
    echo "error: The setup of .venv did not finish; see above. The next run of make rebuilds it."
  fi
  rm -f "$LOCK_FILE"
}

# Installs uv from PyPI into a temporary environment, and sets $uv.
bootstrap_uv() {
  bootstrap_directory=$(mktemp -d)
  # In the repository root, pyenv's python3 would require the version in .python-version.
  (cd "$bootstrap_directory" && python3 -m venv uv) &&
    "$bootstrap_directory/uv/bin/python" -m pip install --quiet uv ||
    exit_with_error "Cannot install uv with python3. Install uv, micromamba, mamba or conda."
  uv=$bootstrap_directory/uv/bin/uv
}

create_venv() {
  uv=$(command -v uv) || bootstrap_uv
  # torchvision excludes Python 3.14.1.
  "$uv" venv --no-project --python "==$PYTHON_VERSION.*,!=3.14.1" .venv ||
    exit_with_error "uv can neither find nor download Python $PYTHON_VERSION." \
      "Put python$PYTHON_VERSION on PATH, or install micromamba, mamba or conda."
  # Debian's Python has no ensurepip.
  .venv/bin/python -m ensurepip --default-pip >/dev/null 2>&1 || "$uv" pip install --python .venv pip
}

# With pip and not uv, so that the user's pip configuration applies.
install_packages() {
  .venv/bin/python -m pip install --constraint constraints.txt --editable ".[lab,test]"
}

set_up_environment() {
  installed_version=$(get_installed_version)
  if [ "$installed_version" = "$PYTHON_VERSION" ] && is_up_to_date; then
    return
  fi
  if [ -L .venv ]; then # it belongs to another checkout, so it is never modified
    [ "$installed_version" = "$PYTHON_VERSION" ] ||
      exit_with_error ".venv links to an environment without Python $PYTHON_VERSION. Remove the link."
    echo "warning: .venv is a symbolic link, so it is not updated to constraints.txt."
    return
  fi

  acquire_lock
  action=create
  if [ ! -e .venv ]; then
    echo "Creating .venv with Python $PYTHON_VERSION."
  elif [ ! -f "$READY_FILE" ]; then
    echo "Rebuilding .venv: its setup did not finish."
  elif [ "$installed_version" != "$PYTHON_VERSION" ]; then
    echo "Rebuilding .venv: its Python version is $installed_version, not $PYTHON_VERSION."
  else
    echo "Updating .venv: the requirements changed."
    action=update
  fi
  bootstrap_directory=
  rm -f "$READY_FILE"
  trap clean_up EXIT
  trap 'exit 130' HUP INT TERM

  conda=$(find_conda)
  if [ "$action" = create ]; then
    rm -rf .venv
    if [ -n "$conda" ]; then
      "$conda" env create --yes --prefix "$PWD/.venv" --file environment.yml
    else
      create_venv
      install_packages
    fi
  elif [ -n "$conda" ] && [ -d .venv/conda-meta ]; then
    # `conda env update` has no --yes.
    CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
      "$conda" env update --prefix "$PWD/.venv" --file environment.yml
  else
    install_packages
  fi
  compute_checksum >"$READY_FILE"
}

# A failure is only a warning: the environment is complete for everything but rendering.
set_up_quarto() {
  if [ -x .venv/bin/quarto ] || has_command quarto || [ -L .venv ]; then
    return
  fi
  echo "Installing quarto-cli, which downloads Quarto from github.com."
  log_file=.venv/quarto-install.log
  .venv/bin/python -m pip install --no-deps --constraint constraints.txt quarto-cli \
    >"$log_file" 2>&1 ||
    echo "warning: Cannot install quarto-cli; $log_file has pip's output. The article and its" \
      "tests need Quarto: install it from https://quarto.org and put it on PATH, or run make" \
      "again with access to github.com. The rest of .venv is ready."
}

case "${1-}" in
environment) set_up_environment ;;
quarto) set_up_quarto ;;
*) exit_with_error "Usage: sh scripts/setup.sh environment|quarto" ;;
esac
