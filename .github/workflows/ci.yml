name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pinned:
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  lowest:
    runs-on: ubuntu-latest
    env:
      TI_LOADER_REQUIRE_MINIO: "1"
      TI_LOADER_REQUIRE_T5: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: mamba-org/setup-micromamba@v2
      - run: make minio chromium
      - run: uv venv
      - run: uv pip install --torch-backend cpu --resolution lowest-direct --editable '.[onnx,serve,train,dev]'
      - run: .venv/bin/pytest --numprocesses auto --dist loadfile
