#pragma once

// A loop that is unrolled, so that the arrays which it indexes stay in registers.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
