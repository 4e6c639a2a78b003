# Puts the workers on NVIDIA GPUs:
#   docker compose -f compose.yaml -f compose.gpu.yaml up
#
# By default one process, the service `decode`, runs all three roles on card 0: separate processes
# would take turns on the card, and hold the language model twice. A role gets a process of its own
# when it is given a card, with ENCODER_GPU or PREFILL_GPU, and EPD_TOPOLOGY overrules all that.
# Each worker's first log lines say which roles, card and context length it has.
#
# A worker of several ranks needs a card for each: EPD_TENSOR_PARALLEL_SIZE=2 DECODE_GPU=0,1.

# For CUDA IPC, prefill and decode must see each other's card and share a PID namespace.
x-peer: &peer
  image: epd:cuda
  pid: service:namespaces
  ipc: service:namespaces
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, capabilities: [gpu], count: all}

x-peer-environment: &peer-environment
  CUDA_DEVICE_ORDER: PCI_BUS_ID # as nvidia-smi counts
  TINI_SUBREAPER: "1" # tini is not process 1 there

services:
  gateway:
    image: epd:cuda
    build:
      args:
        VARIANT: cuda
        TORCH_BACKEND: ${TORCH_BACKEND:-}

  encoder:
    image: epd:cuda
    extends:
      file: docker/topologies.yaml
      service: encoder in ${EPD_TOPOLOGY:-e${ENCODER_GPU:+/}p${PREFILL_GPU:+/}d}
    environment:
      EPD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${ENCODER_GPU:-0}"]}

  prefill:
    <<: *peer
    extends:
      file: docker/topologies.yaml
      service: prefill in ${EPD_TOPOLOGY:-e${ENCODER_GPU:+/}p${PREFILL_GPU:+/}d}
    environment:
      <<: *peer-environment
      EPD_DEVICE: cuda:${PREFILL_GPU:-0}
      EPD_GPU_MEMORY_UTILIZATION: ${PREFILL_GPU_SHARE:-0.3}

  decode:
    <<: *peer
    extends:
      file: docker/gpu-shares.yaml
      service: ${EPD_TOPOLOGY:-e${ENCODER_GPU:+/}p${PREFILL_GPU:+/}d}
    environment:
      <<: *peer-environment
      EPD_DEVICE: cuda:${DECODE_GPU:-0}

  # Only holds the namespaces, so that they are not the host's and outlive any worker.
  namespaces:
    image: epd:cuda
    pull_policy: never
    entrypoint: [tini, --, sleep]
    command: [infinity]
    ipc: shareable
    shm_size: 2gb # for NCCL between ranks
    network_mode: none
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
