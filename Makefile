# Names the tasks. Each one first installs whatever is missing and brings the build up to date.
PYTHON := .venv/bin/python

.PHONY: demo test bench bench-full lint format build

demo: build
	$(PYTHON) examples/demo.py

test: build
	build/dev/bin/flyweight_tests --gtest_brief=1
	$(PYTHON) -m pytest -q

bench bench-full: build
	scripts/setup.sh bench
	$(PYTHON) benchmarks/run.py $(if $(filter bench-full,$@),--full) $(ARGS)

lint: build
	scripts/setup.sh lint
	scripts/lint.sh

format:
	scripts/setup.sh lint
	scripts/lint.sh --fix

build:
	scripts/setup.sh
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=build/dev \
		-Ccmake.define.FLYWEIGHT_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)
