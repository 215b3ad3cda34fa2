# 25.10 has Python 3.12 and CUDA 13, which the pinned torch is built for.
FROM nvcr.io/nvidia/tritonserver:25.10-py3

# The base image fixes the Ubuntu release, whose archive drops the versions that a pin would name.
# The GPU kernels compile their launchers at run time, so the compiler and Python's headers stay.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Triton's Python backend takes its packages from the first Python on PATH.
# The base image's PYTHONPATH would put DALI's packages and the working folder before them.
ENV PATH=/opt/draftline/bin:$PATH \
    PYTHONPATH="" \
    DRAFTLINE_CACHE=/opt/draftline/ops \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    HOME=/cache

WORKDIR /usr/src/draftline
COPY pyproject.toml constraints.txt ./
COPY deploy/install.sh ./deploy/
RUN deploy/install.sh dependencies /opt/draftline

ARG CUDA_ARCHS="80 86 89 90"
COPY . .
# On a GPU that CUDA_ARCHS leaves out, the server adds a library to DRAFTLINE_CACHE.
RUN deploy/install.sh draftline /opt/draftline \
    && mkdir -p /cache /models \
    && chown -R 1000:1000 /cache "$DRAFTLINE_CACHE"

# The base image's triton-server user.
USER 1000:1000
WORKDIR /models
VOLUME /cache
EXPOSE 8000 8001 8002 8003 8004

# Unlike Triton's own readiness, this fails while the engine is starting, draining or broken.
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m \
    CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8004/ready"]

ENTRYPOINT ["draftline", "serve", "--host", "0.0.0.0", "--openai-port", "8003", "--health-port", "8004"]
CMD []
