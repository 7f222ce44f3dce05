#!/usr/bin/env bash
# Fuzzes the safetensors, GGUF and adapter readers under ASan and UBSan, each for this many seconds.
# Corpora and findings stay in build/fuzz. To repeat a finding: build/fuzz/bin/fuzz_READER FILE
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-600}
python=${PYTHON:-$PWD/.venv/bin/python}

cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DFLYWEIGHT_FUZZ=ON -DFLYWEIGHT_CUDA=OFF -DPython_EXECUTABLE="$python" \
  -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only"
cmake --build build/fuzz --target fuzz_safetensors fuzz_gguf fuzz_adapter
"$python" tests/fuzz/make_seeds.py build/fuzz/corpus

for reader in safetensors gguf adapter; do
  OMP_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1 "build/fuzz/bin/fuzz_$reader" "build/fuzz/corpus/$reader" \
    -max_total_time="$seconds" -max_len=16384 -timeout=10 -malloc_limit_mb=1024 \
    -artifact_prefix="build/fuzz/$reader-" -verbosity=0 -print_funcs=0 -print_final_stats=1
done
