# One image for every service in docker-compose.yml. Secrets and data are mounted, never copied in.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's small CPU build. Leave this empty for PyPI's, which runs on NVIDIA GPUs.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch>=2.11" torchvision

COPY pyproject.toml README.md LICENSE /source/
COPY fedthorn /source/fedthorn
RUN pip install --no-cache-dir /source "flwr==1.42.*"

# Compose runs each service as the owner of its bundle, so `state` must suit any user.
RUN useradd --uid 1000 --no-create-home fedthorn \
    && mkdir --parents /service/state \
    && chmod 1777 /service/state
ENV HOME=/service/state USER=fedthorn PYTHONUNBUFFERED=1
WORKDIR /service
USER 1000
CMD ["fedthorn", "deploy", "--help"]
