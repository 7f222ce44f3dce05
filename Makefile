# Names the tasks. Each one first installs whatever is missing and brings the build up to date.
PYTHON := .venv/bin/python

.PHONY: demo test bench bench-full lint format sanitize fuzz gpu-check gpu-pack build

demo: build
	mkdir -p out
	build/dev/bin/flyweight generate --model samples/shapes --prompt "a red circle on a blue background" \
		--quantize fp8_e4m3 --lora samples/stripes.safetensors:0.8 --ram 2GiB --device cpu -o out/demo.png

test: build
	build/dev/bin/flyweight_tests --gtest_brief=1
	$(PYTHON) -m pytest -q

bench bench-full: build
	scripts/setup.sh bench
	TRANSFORMERS_VERBOSITY=error $(PYTHON) benchmarks/run.py $(if $(filter bench-full,$@),--full) $(ARGS)

lint: build
	scripts/setup.sh lint
	scripts/lint.sh

# torch's thread pool is not instrumented, so ThreadSanitizer gets one torch thread.
sanitize: build
	for kind in thread address,undefined; do \
		cmake -S . -B build/$${kind%,*} -G Ninja -DPython_EXECUTABLE=$(abspath $(PYTHON)) -DFLYWEIGHT_TESTS=ON -DFLYWEIGHT_CUDA=OFF \
			-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$$kind -fno-sanitize-recover=all" && \
		cmake --build build/$${kind%,*} --target flyweight_tests || exit; \
	done
	OMP_NUM_THREADS=1 build/thread/bin/flyweight_tests --gtest_brief=1 --gtest_filter='Streamer*:Placement*:*/emulated'
	build/address/bin/flyweight_tests --gtest_brief=1

fuzz: build
	scripts/setup.sh fuzz
	scripts/fuzz.sh $(ARGS)

# These two install nothing, since GPU machines often have no network.
gpu-check gpu-pack:
	scripts/$@.sh $(ARGS)

format:
	scripts/setup.sh lint
	scripts/lint.sh --fix

build:
	scripts/setup.sh
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=build/dev \
		-Ccmake.define.FLYWEIGHT_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)
