# Decode's share of a card that holds one of each worker, under each EPD_TOPOLOGY. Prefill has
# 0.3, and a separate encoder, which has no pool to size, takes what it needs of the rest.
services:
  e/p/d:
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.45}
  e/pd:
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.75}
  ep/d: &beside-prefill
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.6}
  p/d: *beside-prefill
  epd: &alone
    environment:
      EPD_GPU_MEMORY_UTILIZATION: ${DECODE_GPU_SHARE:-0.9}
  pd: *alone
