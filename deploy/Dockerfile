# From the repository's root: docker build --file deploy/Dockerfile --tag ti-loader .
# For CUDA: docker build --file deploy/Dockerfile --tag ti-loader-gpu --build-arg RUNTIME=onnx-gpu .
FROM python:3.14-slim

ARG RUNTIME=onnx
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY deploy/install /source/deploy/install
COPY ti_loader /source/ti_loader
RUN bash /source/deploy/install "${RUNTIME}" \
    && rm -r /source \
    && useradd --uid 1000 --create-home server

USER 1000
EXPOSE 8000
# Mount an export at /export. Set TI_LOADER_REGISTRY, and either set TI_LOADER_API_KEY or pass --keys.
ENTRYPOINT ["ti-loader", "serve", "/export", "--host", "0.0.0.0"]
