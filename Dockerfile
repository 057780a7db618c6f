# Three images:
#   docker build --target build     -t REGISTRY/slipway-build:VERSION .       the quantizer and downloader: no torch, no CUDA
#   docker build --target predictor -t REGISTRY/slipway-predictor:VERSION .   a predictor or router: no torch, no CUDA
#   docker build --target serving   -t REGISTRY/slipway-serving:VERSION .     an engine on vLLM; it can do all three
ARG PYTHON_IMAGE=python:3.12-slim
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

FROM scratch AS source
COPY pyproject.toml setup.py constraints.txt README.md LICENSE* /
COPY submission /submission
COPY http_support /http_support
COPY storage /storage
COPY quantize /quantize
COPY serving /serving
COPY arena /arena
COPY router /router


FROM ${PYTHON_IMAGE} AS compiled
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY --from=source / /source
RUN python -m venv /opt/slipway
# What `python -m quantize` and `python -m serving.downloader` import, and no more.
ARG BUILD_PACKAGES="boto3 huggingface_hub numpy platformdirs pydantic pyyaml requests sentencepiece tenacity tokenizers xxhash"
RUN /opt/slipway/bin/pip install --no-cache-dir --constraint /source/constraints.txt ${BUILD_PACKAGES}
RUN /opt/slipway/bin/pip install --no-cache-dir --no-deps /source
# The kernels are optional to an install, so their absence would otherwise go unnoticed.
RUN /opt/slipway/bin/python -c "import quantize._kernels, quantize.build, serving.downloader"


FROM ${PYTHON_IMAGE} AS build
COPY --from=compiled /opt/slipway /opt/slipway
ENV PATH=/opt/slipway/bin:$PATH HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
CMD ["python", "-m", "quantize", "--help"]


FROM ${PYTHON_IMAGE} AS predictor
# What `python -m serving --engine` and the router import, and no more.
ARG PREDICTOR_PACKAGES="aiohttp boto3 cryptography duckdb fastapi jinja2 platformdirs prometheus-client pydantic tokenizers uvicorn uvloop xxhash"
RUN --mount=from=source,target=/source,rw \
    python -m pip install --no-cache-dir --constraint /source/constraints.txt ${PREDICTOR_PACKAGES} \
    && python -m pip install --no-cache-dir --no-deps /source \
    && python -c "import serving.server, serving.startup, serving.predictor.engine_client, router.__main__, arena.compaction"
USER 1000:1000
CMD ["python", "-m", "serving", "--help"]


FROM ${VLLM_IMAGE} AS serving
ARG SERVING_PACKAGES="aiohttp boto3 cryptography duckdb fastapi platformdirs prometheus-client psutil sentencepiece tenacity uvicorn uvloop xxhash"
# These require torch. vLLM's image has a later NCCL than its torch pins, and resolving them would put the older one back.
ARG TORCH_PACKAGES="accelerate"
# The constraints hold every package of the image at its version, so a conflict fails the build.
RUN --mount=from=source,target=/source,rw \
    python3 -m pip list --format=freeze > /source/installed.txt \
    && python3 -m pip install --no-cache-dir --constraint /source/installed.txt ${SERVING_PACKAGES} \
    && python3 -m pip install --no-cache-dir --no-deps ${TORCH_PACKAGES} /source \
    && (command -v python || ln -s "$(command -v python3)" /usr/local/bin/python) \
    && python -c "import accelerate, serving.server, serving.engine_server.lifecycle, quantize.build"
# Pods have a read-only root, so whatever has no bytecode here would be compiled anew by every process of every pod.
RUN python -m compileall -qq -j 0 $(python -c "import site; print(*site.getsitepackages())") || true
ENV VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /
USER 1000:1000
ENTRYPOINT []
CMD ["python", "-m", "serving", "--help"]
