#!/usr/bin/env bash
# Makes a virtual environment that Triton's Python backend can use: Python 3.11 or 3.12, with a shared libpython.
set -euo pipefail

venv=${1:?usage: make_venv.sh FOLDER}
cache=${DRAFTLINE_CACHE:-$HOME/.cache/draftline}

fail() {
    echo "error: $*" >&2
    exit 1
}

is_suitable() {
    "$1" - 2>/dev/null <<'PYTHON'
import ensurepip, pathlib, sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
library = pathlib.Path(sysconfig.get_config_var("LIBDIR"), "libpython%s.so.1.0" % version)
sys.exit(version not in ("3.11", "3.12") or not library.exists())
PYTHON
}

find_python() {
    local candidate
    for candidate in python3 python3.{11,12} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[12]*/bin/python3 \
        "$cache"/python/bin/python3 "$cache"/python/cpython-*/bin/python3; do
        if is_suitable "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

provide_python() {
    local conda uv
    echo "No Python 3.11 or 3.12 with venv and a shared libpython was found; fetching one into $cache/python" >&2
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create --yes --quiet --prefix "$cache/python" --override-channels --channel conda-forge python=3.11
        return
    fi
    if ! uv=$(command -v uv); then
        python3 -m pip install --quiet --upgrade --target "$cache/uv" uv || return
        uv=$cache/uv/bin/uv
    fi
    UV_PYTHON_BIN_DIR=$cache/uv/links "$uv" python install --install-dir "$cache/python" 3.11
}

[[ $(uname -s) == Linux ]] || fail "Triton Inference Server runs on Linux only; use docker compose, or WSL 2"
if [[ -n ${PYTHON:-} ]]; then
    is_suitable "$PYTHON" || fail "$PYTHON is not Python 3.11 or 3.12 with venv and a shared libpython"
    python=$PYTHON
elif ! python=$(find_python); then
    { provide_python >&2 && python=$(find_python); } ||
        fail "could not fetch a Python; install 3.11 or 3.12 (Debian, Ubuntu: apt install python3-venv libpython3-dev)"
fi
echo "Making $venv with $("$python" --version)"
"$python" -m venv "$venv"
