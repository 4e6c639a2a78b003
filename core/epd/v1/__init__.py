"""Generated from protos/epd/v1 by `make protos`."""
