// One instruction set's operations.
#include "kernels.h"

#define QUOTE_EXPANDED(name) #name
#define QUOTE(name) QUOTE_EXPANDED(name)
#define AS_ENTRY(name, type) .name = PER_ISA(name),

const kernel_table PER_DOT(kernels) = {
    .name = QUOTE(DOT),
    .integer_linear = PER_DOT(integer_linear),
    EACH_FLOAT_OPERATION(AS_ENTRY)
};
