#!/usr/bin/env bash
# Installs what building and testing need, and with `lint`, `bench` or `fuzz` what those need besides.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ cmake ninja-build ccache python3-dev python3-venv
  libhwy-dev nlohmann-json3-dev libcli11-dev libpcre2-dev libutf8proc-dev libpng-dev libgtest-dev)
[[ ${1:-} == lint ]] && packages+=(clang-format-22 clang-tidy-22)
[[ ${1:-} == fuzz ]] && packages+=(clang-22 libclang-rt-22-dev)

# Without apt, bring a compiler and CMake: the build fetches the libraries.
if command -v apt-get >/dev/null; then
  missing=()
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *" installed" ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    echo "Installing ${missing[*]}"
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get -qq update
    "${as_root[@]}" apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
  fi
fi

if [[ ! -x .venv/bin/pip ]]; then
  python3 -m venv .venv
  # A torch that is already installed is built against, not downloaded again.
  python3 - <<'PYTHON' >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
import importlib.util, pathlib
if torch := importlib.util.find_spec("torch"):
    print(pathlib.Path(torch.origin).parents[1])
PYTHON
fi

install_once() {
  local done=.venv/${1##*/}
  cmp -s "$1" "$done" && return
  echo "Installing the Python packages in $1"
  .venv/bin/python -m pip install --quiet --requirement "$1"
  cp "$1" "$done"
}
install_once requirements/test.txt
# The benchmarks' peers are compiled for this processor, with ggml's fastest products.
[[ ! -f requirements/${1:-}.txt ]] || CMAKE_ARGS=-DGGML_LLAMAFILE=ON install_once "requirements/$1.txt"
