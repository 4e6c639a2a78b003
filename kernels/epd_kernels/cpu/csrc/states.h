// Addressing in a recurrent layer's pool of states.
#pragma once

#include <stdlib.h>

#include "kernels.h"

// Null for a slot of -1.
static inline float *state_at(const state_batch *batch, int64_t slot, int64_t offset) {
    return slot < 0 ? NULL : batch->data + slot * batch->slot_stride + offset;
}

// Tasks run in any order, so a slot that is written may have no other use.
static inline status check_states(const state_batch *batch) {
    if (!starts_are_valid(batch->starts, batch->sequences, batch->tokens)) return BAD_STARTS;
    bool *used = calloc((size_t)batch->slots + 1, sizeof *used);
    if (!used) return NO_MEMORY;
    status result = OK;
    for (int64_t i = 0; i < batch->sequences + batch->tokens && result == OK; i++) {
        const bool is_target = i >= batch->sequences;
        const int64_t slot = is_target ? batch->targets[i - batch->sequences] : batch->sources[i];
        if (slot == -1) continue;
        if (slot < 0 || slot >= batch->slots) result = BAD_SLOT;
        else if (is_target && used[slot]) result = SHARED_TARGET;
        else used[slot] = true;
    }
    free(used);
    return result;
}
