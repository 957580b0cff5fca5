# Training on NVIDIA GPUs: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# The image is `docker build --build-arg TORCH_INDEX= --tag fedthorn:gpu .`

x-gpu: &gpu
  image: fedthorn:gpu
  # So a service that cannot use its GPU stops, and says why.
  environment: {FEDTHORN_DEVICE: cuda}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  superlink:
    <<: *gpu
    build:
      args: {TORCH_INDEX: ""}
  proxy: {image: "fedthorn:gpu"}
  adversary: {image: "fedthorn:gpu"}
  site-0: *gpu
  site-1: *gpu
  site-2: *gpu
  colluder-0: *gpu
  colluder-1: *gpu
