# Decode, with its share of a card that holds one of each worker, under each topology. Prefill has
# 0.3, and a separate encoder, which has no pool to size, takes what it needs of the rest.
services:
  e/p/d:
    extends: {file: topologies.yaml, service: decode in e/p/d}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.45}
  e/pd:
    extends: {file: topologies.yaml, service: decode in e/pd}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.75}
  ep/d:
    extends: {file: topologies.yaml, service: decode in ep/d}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.6}
  p/d:
    extends: {file: topologies.yaml, service: decode in p/d}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.6}
  epd:
    extends: {file: topologies.yaml, service: decode in epd}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.9}
  auto:
    extends: {file: topologies.yaml, service: decode in auto}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.9}
  pd:
    extends: {file: topologies.yaml, service: decode in pd}
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.9}
