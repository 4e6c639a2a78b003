"""Places below the pool that keep KV under the same keys: host memory, and a folder."""
