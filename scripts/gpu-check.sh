#!/usr/bin/env bash
# Builds for this machine's GPU, runs the tests on it, and prints the GPU benchmarks. It needs no
# network: it takes the environment's packages, and those of gpu-pack.sh if .offline/ is there.
# With --rehearse it does the same on the CPU, with a tiny model, to try the script itself.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo "$PWD/.venv/bin/python" || command -v python3)}
work=$PWD/build/gpu-check
rehearse=${1:-}

if [[ $rehearse == --rehearse ]]; then
  device=cpu
  export CUDAARCHS=90
else
  device=cuda
  CUDAARCHS=$("$python" -c 'import torch
capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
print(";".join(f"{major}{minor}" for major, minor in capabilities))')
  [[ -n $CUDAARCHS ]] || { echo "gpu-check: torch finds no CUDA GPU on this machine." >&2; exit 1; }
  export CUDAARCHS
fi

install=("$python" -m pip install --quiet --no-index --no-deps --upgrade --target "$work/site")
export PYTHONPATH=$work/site PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 FLYWEIGHT_BUILD=$work/build
if [[ -d .offline ]]; then
  mkdir -p "$work/root"
  for package in .offline/*.deb; do dpkg-deb --extract "$package" "$work/root"; done
  find "$work/root" -lname '/*' -printf '%l\0%p\0' | xargs -0 -rn2 sh -c 'ln -sf "$0$1" "$2"' "$work/root"
  export CMAKE_PREFIX_PATH=$work/root/usr
  export LD_LIBRARY_PATH=$work/root/usr/lib/x86_64-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  "${install[@]}" .offline/*.whl
fi

echo "== Building"
"${install[@]}" --no-build-isolation . -Cbuild-dir="$work/build" -Ccmake.define.FLYWEIGHT_TESTS=ON \
  -Ccmake.define.FLYWEIGHT_CUDA=ON -Ccmake.define.FETCHCONTENT_FULLY_DISCONNECTED=ON

# A failed step does not stop the later ones.
failed=()
step() {
  echo "== $1, at $SECONDS s"
  "${@:2}" || failed+=("$1")
}
tests=("$work/build/bin/flyweight_tests" --gtest_brief=1)
step "C++ tests" "${tests[@]}"
step "Python tests" "$python" -m pytest -q --tb=short -k "$device" \
  tests/python/test_{on_device,fused_blocks,generate}.py
if [[ $device == cuda ]]; then
  for tool in memcheck racecheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "compute-sanitizer $tool" timeout 60 compute-sanitizer --tool $tool \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=flyweight "${tests[@]}" --gtest_filter='*Jobs*/cuda'
  done
fi
step "Benchmarks" "$python" benchmarks/gpu.py ${rehearse:+--rehearse} --json "$work/figures.json"

((${#failed[@]} == 0)) || { printf 'gpu-check: failed: %s\n' "${failed[@]}" >&2; exit 1; }
echo "gpu-check: all passed on $device in $SECONDS s."
