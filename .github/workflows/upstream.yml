name: Newest releases

# ti_loader relies on private parts of diffusers, transformers and PyTorch. This tells when a release changes one.
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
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
      - run: uv pip install --torch-backend cpu --resolution highest --editable '.[onnx,serve,train,dev]'
      - run: .venv/bin/pytest --numprocesses auto --dist loadfile
