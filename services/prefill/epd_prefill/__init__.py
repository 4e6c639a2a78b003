"""The prefill service: embedding gathering and chunked prefill."""
