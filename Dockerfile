# Each step is a script in deploy/image/, so that tests/deploy can run it without Docker.
FROM python:3.11.14-slim-bookworm AS slim

FROM slim AS build
# Empty stands for pip's default index, whose torch is a CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY deploy/image/install-pins deploy/image/pins.txt /src/deploy/image/
RUN /src/deploy/image/install-pins /opt/venv
COPY deploy/image/install-loadbay /src/deploy/image/
COPY setup.py pyproject.toml /src/
COPY handlers /src/handlers
RUN /src/deploy/image/install-loadbay /opt/venv

FROM slim AS base
COPY deploy/image/install-system /opt/loadbay/deploy/image/
RUN /opt/loadbay/deploy/image/install-system
COPY --from=build /opt/venv /opt/venv
COPY --chmod=755 configs /opt/loadbay/configs
COPY --chmod=755 demo /opt/loadbay/demo
COPY --chmod=755 deploy/image/bin /opt/loadbay/deploy/image/bin
# On a GPU, torch would hand some operators to Triton, which needs a C compiler. `loadbay check` reads
# TS_CONFIG_FILE too, and so plans for one worker.
ENV PATH=/opt/loadbay/deploy/image/bin:/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HOME=/home/loadbay \
    TRITON_CACHE_DIR=/home/loadbay/.cache/triton \
    TORCH_DISABLE_NATIVE_JIT=1 \
    LOADBAY_STATE_DIR=/tmp/loadbay \
    TS_CONFIG_FILE=/opt/loadbay/configs/config.properties
WORKDIR /home/loadbay
EXPOSE 8080 8082 7070
# It needs no key and no port. TorchServe's /ping stays green over failed models.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["loadbay", "status", "--local"]
ENTRYPOINT ["tini", "-s", "--"]

# loadbay's own server, with no Java.
FROM base AS standalone
CMD ["loadbay", "serve", "model_store/models.mar", "--host", "0.0.0.0", "--grpc-port", "7070", "--logs", "-"]
USER 10001:10001

# DeepSpeed compiles its all-reduce for the CPU that it finds itself on.
FROM standalone AS standalone-llm
USER root
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
USER 10001:10001

# TorchServe ends a worker by running procps's `kill`. Java's packages put links in man1, which slim images lack.
FROM base AS with-java
RUN mkdir -p /usr/share/man/man1 && apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps && rm -rf /var/lib/apt/lists/*
# Management is left on the container's own loopback. torchrun's ranks meet in a file, since its stores listen on
# every interface.
ENV PET_RDZV_CONF=store_type=file \
    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 \
    TS_INFERENCE_ADDRESS=http://0.0.0.0:8080 \
    TS_MANAGEMENT_ADDRESS=http://127.0.0.1:8081 \
    TS_METRICS_ADDRESS=http://0.0.0.0:8082 \
    TS_GRPC_INFERENCE_ADDRESS=0.0.0.0
CMD ["serve"]

FROM with-java AS llm
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
USER 10001:10001

FROM with-java AS server
USER 10001:10001
