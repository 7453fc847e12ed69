# Sourced by the other scripts. Sets $root and $python.
#
# PAGED_QUANT_PYTHON names an interpreter to use as it is, with nothing installed into it.
# Without it, the scripts make and fill .venv in the checkout.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PAGED_QUANT_PYTHON:-$root/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Runs `pip install` in .venv, unless it has already run there with the same inputs.
install() {
    [ -z "${PAGED_QUANT_PYTHON:-}" ] || return 0
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "PagedQuant needs Python 3.10 or newer as python3." >&2
            exit 1
        fi
        python3 -m venv "$root/.venv"
    fi
    local stamp
    stamp=$root/.venv/installed-$(echo "$@" | cat - "$root/pyproject.toml" | cksum | cut -d' ' -f1)
    [ ! -e "$stamp" ] || return 0
    echo "Installing into .venv. The first time this fetches torch, which is several GB." >&2
    "$python" -m pip install --quiet "$@"
    touch "$stamp"
}

# Makes the checkout importable as paged_quant from $scratch, whatever its folder is called.
link_package() {
    ln -s "$root" "$scratch/paged_quant"
}

# Prints the ComfyUI that tests/conftest.py will find, if there is one.
find_comfy() {
    local place places=("$root/../.." "$HOME/comfy/ComfyUI")
    [ -z "${COMFYUI_PATH:-}" ] || places=("$COMFYUI_PATH")
    for place in "${places[@]}"; do
        if [ -f "$place/comfy/sd.py" ]; then
            echo "$place"
            return
        fi
    done
}

# Prints that ComfyUI's requirements, less two. The templates are gigabytes of pictures that no test opens.
# torchaudio's releases trail torch's and could pull it back, so it is installed without its dependencies.
host_requirements() {
    tr -d '\r' <"$1/requirements.txt" | grep -vE '^(#|$|comfyui-workflow-templates|torchaudio)'
}

# Not `python -m pytest`, which would put the pack's nodes/ on the path ahead of ComfyUI's nodes.py.
run_pytest='import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())'
