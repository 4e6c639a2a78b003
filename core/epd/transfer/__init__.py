"""Moves KV blocks and embeddings between workers, by content key."""
