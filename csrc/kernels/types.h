// The vocabulary of kernel arguments. Each header in this folder describes one op's kernels as structs of plain
// pointers and sizes, with `on_cpu` defined in cpu/ and `on_cuda` in cuda/. None includes torch, so nvcc reads them.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

struct CUstream_st;

namespace engine {

enum class Type { fp64, fp32, fp16, bf16 };

// Values whose type is settled at run time: small vectors, and others that are not worth a kernel for each type.
struct Values {
  const void* data = nullptr;
  Type type = Type::fp32;
};

// Where a kernel leaves a parameter's gradient. `data` is null where nobody wants it.
struct Destination {
  void* data = nullptr;
  Type type = Type::fp32;
  bool accumulate = false;
};

struct Gpu {
  CUstream_st* stream;
  int index;
  int multiprocessors;
};

HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Carries a type into a generic lambda.
template <class T>
struct Tag {
  using type = T;
};

}  // namespace engine
