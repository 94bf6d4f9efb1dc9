# What is missing is installed into .tools/. To use your own, set SWEEP_CUDA_DIR (a CUDA toolkit with cuDNN) or
# PYTHON (one with PyTorch), CUDA_PYTHON (one with PyTorch for CUDA) or PYTORCH_VERSIONS (see scripts/pytorch-versions).
# `make run` and `make bench` pass ARGS on.

# The scripts and the tests look for the programs here.
export CARGO_TARGET_DIR := $(CURDIR)/target

ARGS ?=
PREFIX ?= $(HOME)/.local
PRINT_PYTHON := 'import sys; print(sys.executable)'
DEFAULT_WIDTHS := target/fixtures/default-widths
SMALL_FIXTURES := $(filter-out %/default-widths,$(wildcard tests/fixtures/*))
# A test that runs PyTorch takes 1 to 2.6 GiB, so the free memory bounds how many run at once, as the cores do.
FREE_KIB = $(or $(shell awk '/^MemAvailable:/ { print $$2 }' /proc/meminfo 2>/dev/null),8388608)
PYTORCH_TEST_THREADS = $(shell printf '%s\n' $$(nproc 2>/dev/null) $$((1 + $(FREE_KIB) / 2621440)) | sort -n | head -n 1)

.PHONY: run build cuda wheel install dist test test-browser test-slurm test-install gpu-test bench bench-kernels lint lint-cuda fixtures
.NOTPARALLEL:

# The main job, on CUDA if there is a GPU.
run: build
	scripts/build-cuda --if-gpu
	target/release/sweep $(ARGS)

build:
	cargo build --locked --release -p sweep

# The CUDA worker, beside target/release/sweep. It builds without a GPU.
cuda: build
	scripts/build-cuda

# A wheel in target/wheels, for pip. WITH_CUDA=0 leaves the CUDA worker out.
wheel:
	scripts/wheel

# These two take WITH_CUDA=0 to leave the CUDA worker out, and WITH_LIBRARIES=1 to add NVIDIA's libraries.
install:
	scripts/install "$(DESTDIR)$(PREFIX)"

# An archive in target/dist that unpacks into any prefix.
dist:
	scripts/dist

# Every test that needs no GPU.
test: $(DEFAULT_WIDTHS)/expected.json
	cargo test --locked --no-fail-fast
	scripts/cuda-python -c 'import torch'
	scripts/pytorch-versions
	PYTORCH_VERSIONS=$$(scripts/pytorch-versions) PYTHON=$$(scripts/python -c $(PRINT_PYTHON)) CUDA_PYTHON=$$(scripts/cuda-python -c $(PRINT_PYTHON)) \
		RUST_TEST_THREADS=$(or $(RUST_TEST_THREADS),$(PYTORCH_TEST_THREADS)) \
		cargo test --locked --no-fail-fast --test '*' -- --ignored --skip cuda --skip real_slurm
	scripts/python -m unittest discover --start-directory bench
	scripts/python -m unittest discover --start-directory tests/hook

# The HTML reports, in Chromium.
test-browser:
	cargo build --locked
	scripts/browser-test

# The header of a job, in Debian's slurmctld and slurm-client.
test-slurm:
	CUDA_PYTHON=$$(scripts/cuda-python -c $(PRINT_PYTHON)) cargo test --locked --test emulation -- --ignored real_slurm

# Installs with pip, from the archive and with cargo, and runs each.
test-install:
	scripts/install-test

gpu-test: cuda $(DEFAULT_WIDTHS)/expected.json
	scripts/gpu-test

# sweep beside PyTorch. It needs a Python of your own, with PyTorch for CUDA and mamba-ssm.
bench: cuda
	$(or $(PYTHON),python3) bench/compare.py $(ARGS)

# Time and bandwidth of each kernel in one step.
bench-kernels:
	scripts/with-cuda --run cargo run --locked --release -p sweep-cuda --example kernels -- $(ARGS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	scripts/python -m ruff check
	scripts/python -m ruff format --check
	scripts/python -m mypy

# The Rust code behind the `gpu` and `cuda` features. It needs no toolkit.
lint-cuda:
	scripts/lint-cuda

# Rewrites the committed parity fixtures from their configs.
fixtures: $(DEFAULT_WIDTHS)/expected.json
	set -e; for folder in $(SMALL_FIXTURES); do scripts/python bench/fixture.py $$folder/config.yaml $$folder; done
	scripts/python bench/gpt.py tests/gpt_fixture/config.yaml tests/gpt_fixture

$(DEFAULT_WIDTHS)/expected.json: tests/fixtures/default-widths/config.yaml bench/fixture.py bench/xnet2d.py
	scripts/python bench/fixture.py $< $(@D)
