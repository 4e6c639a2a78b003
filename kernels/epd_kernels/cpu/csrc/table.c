// One instruction set's operations.
#include "kernels.h"

#define QUOTE_EXPANDED(name) #name
#define QUOTE(name) QUOTE_EXPANDED(name)

const kernel_table PER_ISA(kernels) = {
    .name = QUOTE(ISA),
    .linear = PER_ISA(linear),
    .norm = PER_ISA(norm),
    .rope_write_kv = PER_ISA(rope_write_kv),
    .paged_attention = PER_ISA(paged_attention),
    .varlen_attention = PER_ISA(varlen_attention),
    .penalise = PER_ISA(penalise),
    .sample = PER_ISA(sample),
    .logprobs = PER_ISA(logprobs),
};
