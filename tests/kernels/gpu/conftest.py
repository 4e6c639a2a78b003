"""These tests run on a card where there is one, and otherwise in Triton's interpreter."""

import os

import torch

# Triton reads this when it is first imported, so a run of the whole suite must set it earlier.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
