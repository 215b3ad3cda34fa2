#!/usr/bin/env bash
# The image's two install steps. They are apart so that a change of code does not fetch torch again.
set -euo pipefail

usage="usage: install.sh dependencies|draftline VENV"
venv=${2:?$usage}
install=("$venv/bin/python" -m pip install --no-cache-dir --constraint constraints.txt)

case $1 in
dependencies)
    python3 -m venv "$venv"
    python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        >"$venv/requirements.txt"
    "${install[@]}" --requirement "$venv/requirements.txt"
    ;;
draftline)
    "${install[@]}" .
    read -ra archs <<<"${CUDA_ARCHS:-}"
    mkdir -p "$DRAFTLINE_CACHE"
    if ((${#archs[@]})); then
        "$venv/bin/python" -m draftline_ops --arch "${archs[@]}"
    fi
    ;;
*)
    echo "$usage" >&2
    exit 2
    ;;
esac
