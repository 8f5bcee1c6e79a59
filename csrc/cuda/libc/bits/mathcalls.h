// Stands before the C library's header of this name on nvcc's include path. A recent glibc declares C23's rsqrt, sinpi
// and cospi as noexcept, CUDA declares them without, and nvcc refuses the pair. No kernel needs the host's.
// There is no include guard, since math.h includes it once for each floating-point type.
#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
