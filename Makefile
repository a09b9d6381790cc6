PYTHON := .tools/python/bin/python
TG := cargo run --quiet --locked --bin tg --

.PHONY: build dist wheel install-wheel demo fuzz test test-models lint bench bench-sass gpu-check

# target/release/tg and target/release/tg-run.
build:
	@scripts/setup build
	cargo build --release --locked

# target/dist/tg-*.tar.gz, whose programs need no LLVM.
dist:
	@scripts/setup dist
	scripts/dist

# target/wheels/tg-*.whl, for any Python from 3.10 on.
wheel:
	@scripts/setup wheel
	rm -rf target/wheels
	PATH=$(CURDIR)/.tools/python/bin:$$PATH maturin build --release --locked --strip

# For the checks and benchmarks that import it.
install-wheel: wheel
	$(PYTHON) -m pip install --quiet --force-reinstall --no-deps target/wheels/tg-*.whl

# Plans one model for a GPU server and for CPU devices, then runs the CPU plan and checks it.
demo:
	@scripts/setup build
	cargo build --locked
	@mkdir -p target/demo
	$(TG) compile examples/gpt2.tg --entry forward -t dgx-h100 -D B=64 -D S=1024 -D T=bf16 -o target/demo/gpt2.tgp
	$(TG) compile examples/mlp.tg -t cpu:4 --spread -D B=8 -D D=512 -o target/demo/mlp.tgp
	cargo run --quiet --locked --bin tg-run -- target/demo/mlp.tgp --random
	$(TG) verify examples/mlp.tg -t cpu:4 --spread -D B=8 -D D=512

test:
	@scripts/setup test
	cargo test --workspace --locked --no-fail-fast
	scripts/test-wheel

# Ten minutes of libFuzzer for each reader.
fuzz:
	@scripts/setup fuzz
	scripts/fuzz 600

# ONNX's node tests, PyTorch's samples of its operators, and real models beside ONNX Runtime and transformers. It downloads the models, and keeps their
# exports (4 GB).
test-models: build install-wheel
	@scripts/setup peers
	@mkdir -p target/onnx/nodes
	$(PYTHON) frontend/tests/onnx/node_cases.py target/onnx/nodes
	$(PYTHON) tests/models/nodes.py target/release/tg target/onnx/nodes
	$(PYTHON) tests/models/export.py target/onnx/models
	$(PYTHON) tests/models/architectures.py target/onnx/models
	$(PYTHON) tests/models/check.py target/release/tg target/onnx/models/*
	$(PYTHON) tests/models/generate.py target/release/tg
	$(PYTHON) tests/models/opinfo.py
	$(PYTHON) tests/models/fine_tune.py
	$(PYTHON) tests/cases/families/make.py target/families --more --seed 1
	TG_FAMILIES=$(CURDIR)/target/families cargo test --workspace --locked --test suite families::

lint:
	@scripts/setup lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --features tg-fuzz/libfuzzer --locked -- -D warnings
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	cd web && npm run --silent lint

# The CPU beside ONNX Runtime, PyTorch, XLA, OpenBLAS and llama.cpp. It downloads four models.
bench: build install-wheel
	@scripts/setup bench
	$(PYTHON) benches/cpu/main.py
	$(PYTHON) benches/pytorch.py

# The machine code of GPU kernels beside Triton's. It needs no GPU.
bench-sass: build
	@scripts/setup triton
	$(PYTHON) benches/sass/compare.py

# target/gpu-check.tar.gz, which checks tg on a machine that has an NVIDIA driver and nothing else.
gpu-check:
	@scripts/setup build
	cargo build --release --locked --package tg --package tg-gpu-check
	rm -rf target/gpu-check
	target/release/gpu-check-bundle target/gpu-check target/release/gpu-check target/release/tg-run
	tar -czf target/gpu-check.tar.gz -C target gpu-check
	@echo "Copy target/gpu-check.tar.gz to a machine with a GPU, and there: tar -xf gpu-check.tar.gz && gpu-check/run"
