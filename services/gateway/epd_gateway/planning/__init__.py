"""Turns a request into what workers are told: one immutable plan, and how to sample."""
