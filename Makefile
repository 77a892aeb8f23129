# Each target sets up whatever it needs, in .venv and target.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export ORT_DISABLE_TELEMETRY := 1
export VIRTUAL_ENV := $(CURDIR)/.venv
export PYO3_PYTHON := $(BIN)/python

CARGO_TEST := cargo test --locked -p unpad-model -p unpad-formats -p unpad-kernels -p unpad
NVRTC = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13/lib

OLDEST_TORCH := $(shell sed -n 's/^torch = \["torch>=\(.*\)"\]/\1/p' pyproject.toml)
OLDEST_ORT := $(shell sed -n 's/^ort = \["onnxruntime>=\(.*\)"\]/\1/p' pyproject.toml)
ORT_HEADERS := $(CURDIR)/target/tools/onnxruntime
ACTIONLINT := $(CURDIR)/target/tools/actionlint

KERAS := target/keras
KERAS_BACKENDS := jax tensorflow torch
ON_KERAS := env KERAS_BACKEND={} KERAS_HOME=$(KERAS)/home/{} $(KERAS)/bin/python
LIBRARIES := target/libraries
SITE := import sysconfig; print(sysconfig.get_path("purelib"))

# The oldest supported Rust, with the libraries of other systems, from conda-forge.
OLDEST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml).0
TOOLCHAIN := $(CURDIR)/target/oldest/rust-$(OLDEST)
ON_OLDEST := PATH="$(TOOLCHAIN)/bin:$$PATH" CARGO_TARGET_DIR=target/oldest CARGO_PROFILE_DEV_DEBUG=false
OTHER_SYSTEMS := aarch64-apple-darwin x86_64-pc-windows-msvc
ARM := aarch64-unknown-linux-gnu
LINUXES := x86_64-unknown-linux-gnu $(ARM)
ARM_TEST := $(ON_OLDEST) CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" UNPAD_SIMD=neon \
	$(CARGO_TEST) --target $(ARM)

.PHONY: example build test test-slow test-oldest-torch test-provider test-keras test-libraries test-cuda test-neon
.PHONY: test-loom sanitize fuzz lint lint-workflow check-api check-systems api api-now wheels
.PHONY: bench bench-keras bench-libraries
.NOTPARALLEL:

example: build
	$(BIN)/python examples/split_words.py chatgptlogin kubernetescluster

.venv/.examples: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv maturin
	$(BIN)/uv pip install --quiet --requirements pyproject.toml --extra examples
	touch $@

.venv/.dev: .venv/.examples
	$(BIN)/uv pip install --quiet --requirements pyproject.toml --extra dev
	touch $@

$(TOOLCHAIN)/bin/cargo:
	micromamba create --quiet --yes --prefix $(TOOLCHAIN) --channel conda-forge \
		rust=$(OLDEST) $(addprefix rust-std-,$(LINUXES) $(OTHER_SYSTEMS))

build: .venv/.examples
	PATH="$(BIN):$$PATH" maturin develop --release --locked --uv

test: .venv/.dev build
	$(CARGO_TEST)
	levels=$$($(BIN)/python tests/lower_levels.py) && for level in $$levels; do \
		UNPAD_SIMD=$$level $(CARGO_TEST) --test engine --test programs --test guard_pages || exit 1; \
		UNPAD_SIMD=$$level $(BIN)/pytest tests/scan -k 'random_program or corner or test_scan_cells' || exit 1; \
	done
	$(BIN)/pytest

test-slow: .venv/.dev build
	$(BIN)/pytest -m slow --durations 10

# The oldest supported PyTorch still has TorchScript.
test-oldest-torch: .venv/.dev build
	$(BIN)/uv pip install --quiet --target target/oldest/torch 'torch==$(OLDEST_TORCH).*'
	PYTHONPATH=$(CURDIR)/target/oldest/torch $(BIN)/pytest tests/drop_in

# The provider from C, and in the oldest supported ONNX Runtime. Needs micromamba and cc.
test-provider: export ORT_INCLUDE := $(ORT_HEADERS)/include/onnxruntime/core/session
test-provider: .venv/.dev build $(ORT_HEADERS)/include
	$(BIN)/pytest tests/provider -k c_example
	$(BIN)/uv pip install --quiet --no-deps --target target/oldest/onnxruntime 'onnxruntime==$(OLDEST_ORT).*'
	PYTHONPATH=$(CURDIR)/target/oldest/onnxruntime $(BIN)/pytest tests/provider

$(ORT_HEADERS)/include:
	micromamba create --quiet --yes --prefix $(ORT_HEADERS) --channel conda-forge --no-deps 'onnxruntime-cpp=1.24.2=*cpu'

# An environment of its own, which finds PyTorch, pytest and the built package in .venv. It takes options for pip.
define environment
$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(1) --requirements $<
echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE)')')" > "$$($(@D)/bin/python -c '$(SITE)')/outer.pth"
touch $@
endef

$(KERAS)/.installed: tests/keras_layers/requirements.txt | .venv/.dev
	$(call environment)

# Two back ends at a time: tracing and compiling keep only one core busy.
test-keras: $(KERAS)/.installed build
	printf '%s\n' $(KERAS_BACKENDS) | xargs -P 2 -I {} $(ON_KERAS) -m pytest -q -rfE -p no:cacheprovider tests/keras_layers

bench-keras: $(KERAS)/.installed build
	printf '%s\n' $(KERAS_BACKENDS) | xargs -I {} $(ON_KERAS) benches/keras_models.py

$(LIBRARIES)/.installed: tests/libraries/requirements.txt | .venv/.dev
	$(call environment,--no-deps)

# .venv's huggingface_hub names a plug-in for pytest that the older one here lacks.
test-libraries: $(LIBRARIES)/.installed build
	$(LIBRARIES)/bin/python -m pytest --disable-plugin-autoload tests/libraries

bench-libraries: $(LIBRARIES)/.installed build
	$(LIBRARIES)/bin/python benches/libraries.py

# Needs g++, and no GPU.
test-cuda: .venv/.dev
	LD_LIBRARY_PATH="$(NVRTC)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" cargo test --locked -p unpad-cuda

# Needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
# The tests of splitting among threads are the same code on every level, and take minutes under emulation.
test-neon: $(TOOLCHAIN)/bin/cargo
	QEMU_CPU=neoverse-n1 $(ARM_TEST) --lib --test engine -- --skip threads

# The thread team's lock-free code, in every order that a model of memory allows.
test-loom:
	cargo test --locked -p unpad-loom

# The engine's tests under AddressSanitizer, which needs a nightly toolchain. UNPAD_SIMD picks the level.
sanitize:
	RUSTFLAGS=-Zsanitizer=address cargo +nightly test -p unpad --test engine --target host-tuple

# Needs a nightly toolchain and cargo-fuzz.
fuzz: .venv/.dev
	$(BIN)/python fuzz/seed.py
	cargo +nightly fuzz run -O -a -s none readers -- -max_total_time=600 -timeout=10 -malloc_limit_mb=256 -max_len=16384
	cargo +nightly fuzz run -O -a -s none programs -- -max_total_time=600 -timeout=10 -max_len=16384
	cargo +nightly fuzz run -O -a -s none layouts -- -max_total_time=600 -timeout=10 -max_len=256

lint: .venv/.dev
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# Needs micromamba.
lint-workflow: $(ACTIONLINT)/bin/actionlint
	$(ACTIONLINT)/bin/actionlint .github/workflows/*.yml

$(ACTIONLINT)/bin/actionlint:
	micromamba create --quiet --yes --prefix $(ACTIONLINT) --channel conda-forge actionlint

# manylinux_2_28 wheels for x86-64 and AArch64 in dist, from any Linux: zig links against that glibc. Needs micromamba.
wheels: .venv/.examples $(TOOLCHAIN)/bin/cargo
	$(BIN)/uv pip install --quiet pyelftools ziglang
	for target in $(LINUXES); do \
		PATH="$(TOOLCHAIN)/bin:$(BIN):$$PATH" CARGO_TARGET_DIR=target/oldest maturin build --release --locked \
			--zig --target $$target --compatibility manylinux_2_28 --out dist || exit 1; \
	done
	$(BIN)/python scripts/check_wheels.py $(foreach machine,x86_64 aarch64,dist/unpad-*-manylinux_2_28_$(machine).whl)

# Needs micromamba.
check-systems: $(TOOLCHAIN)/bin/cargo
	unset PYO3_PYTHON; $(ON_OLDEST) PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1 cargo clippy --locked --workspace \
		$(addprefix --target ,x86_64-unknown-linux-gnu $(OTHER_SYSTEMS)) -- -D warnings

# PyO3 gives every module an __all__, which would only repeat the stub.
check-api: api-now
	echo unpad._native.__all__ | \
		$(BIN)/python -m mypy.stubtest --allowlist /dev/stdin --mypy-config-file pyproject.toml unpad._native
	diff -ru api target/api || { echo 'The public API has changed. If that is meant, run `make api`.'; exit 1; }

api: api-now
	cp target/api/* api

api-now: .venv/.dev build
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps -p unpad-model -p unpad-formats -p unpad -p unpad-cuda
	mkdir -p target/api
	$(BIN)/python scripts/rust_api.py target/doc/unpad target/doc/unpad_cuda > target/api/rust.txt
	$(BIN)/python scripts/python_api.py > target/api/python.txt

bench: .venv/.dev build
	$(BIN)/python benches/race.py
