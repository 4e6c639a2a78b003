"""Model families: how a prompt is laid out (no torch), and the networks that compute it."""
