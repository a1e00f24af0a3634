# From the repository's root: docker build --file deploy/Dockerfile --tag ti-loader .
# For CUDA add: --build-arg RUNTIME=onnx-gpu. PyTorch's wheel brings the CUDA libraries.
FROM python:3.11-slim

ARG RUNTIME=onnx
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY ti_loader /source/ti_loader
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${RUNTIME},serve]" \
    && rm -r /source \
    && useradd --uid 1000 --create-home server

USER 1000
EXPOSE 8000
# Mount an export at /export, and set TI_LOADER_API_KEY and TI_LOADER_REGISTRY.
ENTRYPOINT ["ti-loader", "serve", "/export", "--host", "0.0.0.0"]
