# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHECK := PYTHONPATH=scripts $(BIN)/python -m checks.
CPP_FILES = $(shell find csrc scripts tests -name '*.h' -o -name '*.cpp') \
	torch_cudnnrnn/_scan/targets/cuda/prelude.cuh

.PHONY: build demo test test-slow test-emulated lint format sanitize matrix sweep check-kernels check-libraries check-install check-aarch64 check-threads check-pretrained check-macos check-windows wheel cudnn-costs benchmark benchmark-report clean

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

build: $(VENV)/build.installed
	@echo "Compiling; the first time takes about a minute."
	@mkdir -p build
	@$(BIN)/python setup.py build_ext --inplace > build/build.log 2>&1 || { cat build/build.log; exit 1; }
	@grep '^torch_cudnnrnn:' build/build.log
	@pwd > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/checkout.pth"

# make demo TEXT=book.txt trains on a file of your own.
demo: build
	$(BIN)/python examples/char_language_model.py $(if $(TEXT),"$(TEXT)")
	$(BIN)/python examples/slstm_language_model.py $(if $(TEXT),"$(TEXT)")

# Two workers with spinning threads would fight over a small machine's cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

# Between them these two run every test. Only they select by this marker, so pytest alone runs all.
test: build $(VENV)/test.installed
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: build $(VENV)/test.installed
	$(PYTEST) -m slow $(ARGS)

# Scan's tests again, with its CUDA kernels on the emulator in place of the CPU's interpreter.
test-emulated: build $(VENV)/test.installed
	$(PYTEST) --emulated tests/scan -m "not slow and not interpreter" -k "not avx2 and not portable" $(ARGS)

lint: $(VENV)/build.installed $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/lint.installed
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

sanitize: $(VENV)/build.installed $(VENV)/test.installed
	$(CHECK)sanitize $(ARGS)

matrix: build
	$(CHECK)torch_matrix $(ARGS)

sweep: build $(VENV)/test.installed
	$(BIN)/python tests/support/operator_sweep.py $(ARGS)

STEPS ?= scripts/bench/recurrences.py
check-kernels: build
	PYTHONPATH=scripts:tests/support $(BIN)/python -m checks.kernels "$(STEPS)" $(ARGS)

check-libraries: build
	$(CHECK)libraries $(ARGS)

check-install: build
	$(CHECK)install

check-aarch64: $(VENV)/build.installed
	$(CHECK)bare_engine aarch64

check-threads: $(VENV)/build.installed
	$(CHECK)bare_engine threads

check-pretrained: build $(VENV)/test.installed
	$(CHECK)pretrained

check-macos: $(VENV)/build.installed $(VENV)/platforms.installed
	$(CHECK)macos

check-windows: $(VENV)/build.installed
	$(CHECK)windows $(ARGS)

wheel: $(VENV)/build.installed $(VENV)/platforms.installed
	PYTHONPATH=scripts $(BIN)/python -m building.manylinux

cudnn-costs: build
	PYTHONPATH=scripts:tests/support $(BIN)/python -m checks.cudnn_costs

benchmark: build $(VENV)/benchmark.installed
	$(BIN)/python scripts/benchmark.py $(ARGS)

# About an hour. The chart and the tables are of one run; docs/performance.md sums them up.
benchmark-report: build $(VENV)/benchmark.installed
	printf '# Benchmarks\n\n`make benchmark-report` wrote this page. [Performance](performance.md) has the method and a summary.\n\n' > build/benchmarks.md
	$(BIN)/python scripts/benchmark.py all --rounds 5 --chart docs/performance.png >> build/benchmarks.md
	$(CHECK)libraries >> build/benchmarks.md
	mv build/benchmarks.md docs/benchmarks.md

clean:
	rm -rf build torch_cudnnrnn/*.so torch_cudnnrnn/_build.json
