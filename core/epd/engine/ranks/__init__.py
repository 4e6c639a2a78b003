"""Tensor parallelism: rank 0 has the engine, and the other ranks repeat its steps."""
