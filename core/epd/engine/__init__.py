"""The engine that prefill and decode share: schedule, run, commit."""
