"""Kernels for epd's models: `ops` has the signatures, and `backends.load` picks who runs them."""
