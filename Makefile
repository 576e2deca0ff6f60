# Every target sets up what it needs in $(VENV), so each works on a fresh clone.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OLD_TRITONS ?= 3.4.0 3.6.0

BIN := $(VENV)/bin
NATIVE_SOURCES = $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu')
PAGES := README.md CHANGELOG.md LICENSE docs examples benchmarks/README.md benchmarks/results
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-quick lint sanitize compile build docs

demo: build
	$(BIN)/astm-fast demo

test: build $(VENV)/.has-test
	$(PYTEST)

# The product from outside: each entry point's example, each command and the example programs. Then one
# model against stored numbers, and the GPU's kernels against PyTorch.
test-quick: build $(VENV)/.has-test
	$(PYTEST) tests/test_references.py tests/cli tests/test_examples.py \
		tests/models/test_worked_case.py tests/kernels/test_plans.py

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy astm_fast
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

# The site, in build/site. A broken link or anchor is an error.
docs: $(VENV)/.has-docs
	rm -rf build/pages && mkdir -p build/pages
	tar -cf - --exclude __pycache__ $(PAGES) | tar -xf - -C build/pages
	$(BIN)/zensical build --clean --strict

# The tests of the CPU kernels, on a second copy of the C++ with ASan and UBSan. Needs GCC on Linux.
sanitize: export ASTM_FAST_EXTENSIONS := $(CURDIR)/build/sanitized/astm_fast
sanitize: $(VENV)/.has-test
	ASTM_FAST_SANITIZE=1 $(BIN)/python setup.py -q build_ext --build-lib build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PYTEST) --capture=sys -k 'baseline or avx or neon or test_cpu' \
		tests/backends tests/ops tests/data

# Compiles the GPU kernels, with no GPU, under the environment's Triton and under older ones.
compile: $(VENV)/.installed $(OLD_TRITONS:%=$(VENV)/triton-%)
	$(BIN)/python -m benchmarks.gpu_compile --quick
	for release in $(OLD_TRITONS); do \
		PYTHONPATH=$(VENV)/triton-$$release $(BIN)/python -m benchmarks.gpu_compile --quick || exit; \
	done

$(VENV)/triton-%: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --no-compile --target $@ triton==$*

build: $(VENV)/.installed
	$(BIN)/python setup.py -q build_ext --inplace

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Without build isolation the objects in build/ stay valid, and only what changes is compiled again.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install 'setuptools>=77' pybind11 ninja
	$(BIN)/python -m pip install --no-build-isolation '$(TORCH)' -e .
	touch $@

$(VENV)/.has-%: $(VENV)/.installed
	$(BIN)/python -m pip install --no-build-isolation -e '.[$*]'
	touch $@
