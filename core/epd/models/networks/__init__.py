"""The networks, written once against `epd_kernels`."""
