# Puts the workers on NVIDIA GPUs, all on card 0 unless told otherwise:
#   docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  gateway:
    image: epd:cuda
    build:
      args:
        VARIANT: cuda
        TORCH_BACKEND: ${TORCH_BACKEND:-}

  encoder:
    image: epd:cuda
    environment:
      EPD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${ENCODER_GPU:-0}"]}

  prefill:
    image: epd:cuda
    environment:
      EPD_DEVICE: cuda
      EPD_GPU_MEMORY_UTILIZATION: ${PREFILL_GPU_SHARE:-0.3}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${PREFILL_GPU:-0}"]}

  decode:
    image: epd:cuda
    extends:
      file: docker/gpu-shares.yaml
      service: ${EPD_TOPOLOGY:-e/p/d}
    environment:
      EPD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${DECODE_GPU:-0}"]}
