#!/usr/bin/env bash
# Checks the format, lint and types of all code. With --fix, only reformats it.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH
mapfile -t sources < <(find cli examples python src tests -name '*.cc' -o -name '*.h' -o -name '*.cu')

if [[ ${1:-} == --fix ]]; then
  clang-format-22 -i "${sources[@]}"
  ruff check --quiet --select I --fix
  ruff format --quiet
  exit
fi

clang-format-22 --dry-run --Werror "${sources[@]}"
ruff format --check --quiet
ruff check --quiet
mypy --no-error-summary

# GCC's precompiled headers mean nothing to clang, so it gets a configuration without them.
cmake -S . -B build/lint --log-level=WARNING -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
  -DFLYWEIGHT_PYTHON=ON -DFLYWEIGHT_TESTS=ON -DFLYWEIGHT_CUDA=OFF -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null
run-clang-tidy-22 -quiet -hide-progress -p build/lint "^$PWD/(cli|python|src|tests)/"
