#!/usr/bin/env bash
# Gathers in .offline/ what gpu-check.sh needs on an x86-64 machine with no network, beyond its
# compilers, CMake, Ninja, torch, transformers, PEFT, pytest and scikit-build-core. Run it on Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
rm -rf .offline
mkdir -p .offline
cd .offline

apt-get download -qq libhwy-dev libhwy1 nlohmann-json3-dev libcli11-dev libgtest-dev libpcre2-dev \
  libpcre2-8-0 libutf8proc-dev libutf8proc2 libpng-dev libpng16-16 zlib1g-dev zlib1g
python3 -m pip download --quiet --no-deps --only-binary=:all: --platform any \
  diffusers gguf comfy-kitchen importlib-metadata hypothesis sortedcontainers
du -sh .
