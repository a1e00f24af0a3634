PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint test-pretrained test-wheel minio chromium bench bench-gpu fuzz constraints

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(READY): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[onnx,serve,train,dev]'
	touch $@

demo: $(READY)
	$(BIN)/ti-loader demo

# Where Chromium cannot be installed, the other tests still run.
test: $(READY)
	-$(MAKE) --no-print-directory chromium
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-pretrained: $(READY)
	$(if $(MODEL),,$(error Name a model: make test-pretrained MODEL=ID_OR_FOLDER))
	TI_LOADER_TEST_MODEL='$(MODEL)' $(BIN)/pytest -s tests/test_pretrained.py

test-wheel: $(READY)
	PYTHON=$(BIN)/python bash .ci/check-wheel
	PYTHON=$(BIN)/python bash .ci/check-server

# A real S3 server, for the race tests and the benchmarks. Needs micromamba.
minio: .minio/bin/minio
.minio/bin/minio:
	micromamba create --quiet --yes --prefix '$(CURDIR)/.minio' --override-channels --channel conda-forge minio-server

# For the gallery's tests and benchmark. Where there is none yet, it comes from apt.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
chromium:
	for name in "$$TI_LOADER_CHROMIUM" chromium chromium-browser google-chrome; do command -v "$$name" && exit; done; \
	command -v apt-get || { echo 'Install Chromium or Chrome, and set TI_LOADER_CHROMIUM to its path.' >&2; exit 1; }; \
	$(SUDO) apt-get update --quiet && $(SUDO) apt-get install --quiet --yes --no-install-recommends chromium fonts-dejavu-core

bench: $(READY) minio chromium
	for name in encoder outliers loading prompts registry server outage training gallery interfaces; do $(BIN)/python -m benchmarks.$$name || exit; done

# In an environment of its own, because the two ONNX runtimes cannot share one.
bench-gpu:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --constraint constraints.txt --editable '.[onnx-gpu,serve,train,dev]'
	.venv-gpu/bin/pytest -m gpu
	.venv-gpu/bin/python -m benchmarks.encoder cuda
	.venv-gpu/bin/python -m benchmarks.server cuda
	.venv-gpu/bin/python -m benchmarks.training fp16

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.formats.fuzz -max_total_time=120
	$(BIN)/python -m tests.prompts.fuzz -max_total_time=120

constraints:
	{ echo '# The development environment. `make constraints` writes this file from .venv.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -Evi '^(atheris|openvino|triton)=|^(cuda|nvidia)-' | sed -E 's/^onnxruntime(==.*)/&\nonnxruntime-gpu\1/'; } > constraints.txt
