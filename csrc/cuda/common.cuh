// What the CUDA kernels share: dispatch by type, 128-bit loads, reductions and error checks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels/types.h"

namespace engine::cuda {

using bf16 = __nv_bfloat16;
using fp16 = __half;

constexpr unsigned kWholeWarp = ~0u;

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}
inline void check_launch(const char* kernel) { check(cudaGetLastError(), kernel); }

template <class Function>
void dispatch_half(Type type, Function&& function) {
  if (type == Type::fp16) return function(Tag<fp16>{});
  if (type == Type::bf16) return function(Tag<bf16>{});
  throw std::logic_error("this kernel is not built for the type that it was given");
}
template <class Function>
void dispatch_up_to_fp32(Type type, Function&& function) {
  type == Type::fp32 ? function(Tag<float>{}) : dispatch_half(type, function);
}
template <class Function>
void dispatch(Type type, Function&& function) {
  type == Type::fp64 ? function(Tag<double>{}) : dispatch_up_to_fp32(type, function);
}
template <class Function>
void dispatch_flag(bool flag, Function&& function) {
  flag ? function(std::true_type{}) : function(std::false_type{});
}

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Eight neighbouring elements: one 128-bit access for the half types.
constexpr int kPack = 8;
template <class T>
struct alignas(16) Pack {
  T at[kPack];
};

// The pack of `row` that starts at `column`, with zeros past `columns`. `aligned` promises that every pack of the
// row is whole and lies on 16 bytes.
template <class T>
__device__ __forceinline__ Pack<T> load_pack(const T* row, int64_t column, int64_t columns, bool aligned) {
  Pack<T> pack{};
  if (aligned) {
    if (column < columns) pack = *reinterpret_cast<const Pack<T>*>(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.at[i] = column + i < columns ? row[column + i] : T(0.f);
  }
  return pack;
}

template <class T>
__device__ __forceinline__ void store_pack(T* row, int64_t column, int64_t columns, bool aligned, const Pack<T>& pack) {
  if (aligned) {
    if (column < columns) *reinterpret_cast<Pack<T>*>(row + column) = pack;
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (column + i < columns) row[column + i] = pack.at[i];
    }
  }
}

// Two half values, which stay one word until here, since nvcc would give each a register.
template <class T>
__device__ __forceinline__ float2 widen(uint32_t word) {
  if constexpr (std::is_same_v<T, bf16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  return __half22float2(reinterpret_cast<const __half2&>(word));
}

// Rounds two at a time, which takes half as many conversion instructions.
template <class T>
__device__ __forceinline__ Pack<T> narrow(const Wide<T> (&values)[kPack]) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    if constexpr (std::is_same_v<T, bf16>) {
      reinterpret_cast<__nv_bfloat162&>(pack.at[i]) = __floats2bfloat162_rn(values[i], values[i + 1]);
    } else if constexpr (std::is_same_v<T, fp16>) {
      reinterpret_cast<__half2&>(pack.at[i]) = __floats2half2_rn(values[i], values[i + 1]);
    } else {
      pack.at[i] = values[i], pack.at[i + 1] = values[i + 1];
    }
  }
  return pack;
}

template <class Real = float>
__device__ __forceinline__ Real read(const Values& values, int64_t i) {
  if (values.type == Type::fp32) return static_cast<const float*>(values.data)[i];
  if (values.type == Type::bf16) return float(static_cast<const bf16*>(values.data)[i]);
  if (values.type == Type::fp16) return float(static_cast<const fp16*>(values.data)[i]);
  return Real(static_cast<const double*>(values.data)[i]);
}

template <class Real>
__device__ __forceinline__ void write(const Destination& to, int64_t i, Real value) {
  if (to.accumulate) value += read<Real>({to.data, to.type}, i);
  switch (to.type) {
    case Type::fp64: static_cast<double*>(to.data)[i] = value; break;
    case Type::fp32: static_cast<float*>(to.data)[i] = float(value); break;
    case Type::fp16: static_cast<fp16*>(to.data)[i] = fp16(float(value)); break;
    case Type::bf16: static_cast<bf16*>(to.data)[i] = bf16(float(value)); break;
  }
}

// Over each group of `lanes` neighbouring lanes; all of them get the result.
template <int lanes = 32, class Real>
__device__ __forceinline__ Real warp_sum(Real value) {
#pragma unroll
  for (int distance = lanes / 2; distance; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}
template <int lanes = 32>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace engine::cuda
