"""The decode service: KV import and continuous batching."""
