"""Inputs to `penalise`, and what they must give, token by token in NumPy's scalars."""

import numpy as np
import torch

from epd_kernels.ops import PenaltyBatch


def penalty_case(seed, vocabulary, device="cpu"):
    rng = np.random.default_rng(seed)
    logits = (8 * rng.standard_normal((4, vocabulary))).astype(np.float32)
    logits[:, :3] = [-np.inf, 0.0, -0.0][:vocabulary]
    in_prompt = rng.random((5, vocabulary)) < 0.3
    generated = rng.integers(1, 3000, (5, vocabulary)) * (rng.random((5, vocabulary)) < 0.3)
    count_rows = [3, -1, 0, 4]
    repetition = rng.uniform(0.5, 2, 4).astype(np.float32)
    frequency, presence = rng.uniform(-2, 2, (2, 4))

    expected = logits.copy()
    for row, source in enumerate(count_rows):
        seen = np.flatnonzero(in_prompt[source] | (generated[source] > 0)) if source >= 0 else ()
        for token in seen:
            x, n = logits[row, token], generated[source, token]
            scaled = x / repetition[row] if x > 0 else x * repetition[row]
            expected[row, token] = scaled - np.float32(n * frequency[row] + (n > 0) * presence[row])

    counts = (in_prompt + 2 * generated).astype(np.int32)
    fields = (counts, np.array(count_rows, np.int32), repetition, frequency, presence)
    batch = PenaltyBatch(*(torch.from_numpy(field).to(device) for field in fields))
    return torch.from_numpy(logits).to(device), batch, torch.from_numpy(expected)
