# From the repository's root:
#   docker build -f infra/Dockerfile -t efficare:cpu .
#   docker build -f infra/Dockerfile -t efficare:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM ubuntu:24.04 AS cpu
ENV TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM nvidia/cuda:13.2.0-devel-ubuntu24.04 AS cuda
ENV TORCH_INDEX=https://download.pytorch.org/whl/cu132 HOROVOD_GPU_OPERATIONS=NCCL

# hadolint ignore=DL3006
FROM ${DEVICE}
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends build-essential cmake openjdk-17-jre-headless ca-certificates pipx \
 && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH UV_PYTHON_INSTALL_DIR=/opt/python MLFLOW_DISABLE_TELEMETRY=true
WORKDIR /opt/efficare
COPY . .
# Ubuntu's Python is too old, so uv fetches the one in .python-version. The constraints file pins the rest.
# hadolint ignore=DL3013
RUN pipx run uv venv --seed /opt/venv \
 && pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch \
 && pip install --no-cache-dir --constraint constraints.txt '.[all]' boto3 psycopg2-binary \
 && infra/build_horovod.sh /opt/venv/bin/python \
 && install -d -o 1000 /home/ubuntu/work
USER 1000
WORKDIR /home/ubuntu/work
CMD ["efficare", "--help"]
