"""Checks and times the GPU path on a card, with no download. `make gpu-check`; see docs/gpu.md."""
