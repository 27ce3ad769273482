# One NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build
# PyPI's torch is built for CUDA 13, which needs NVIDIA's driver 580 or later.
x-cuda: &cuda
  build:
    args: {TORCH_INDEX: ""}

x-gpu: &gpu
  <<: *cuda
  mem_limit: 8g
  environment:
    # On a GPU, TorchServe's collector needs packages that it does not declare.
    TS_DISABLE_SYSTEM_METRICS: "true"
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  demo-archive: *cuda
  demo: *gpu
  llm-archive:
    <<: *cuda
    command: [build-archive, llm, --ranks, "1"] # Each rank takes a GPU.
  llm: *gpu
  models:
    <<: *gpu
    mem_limit: ${LOADBAY_MEMORY:-8g}
  standalone:
    <<: *gpu
    mem_limit: ${LOADBAY_MEMORY:-8g}
