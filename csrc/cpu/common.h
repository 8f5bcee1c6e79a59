// What the CPU kernels share: dispatch by type, and rows of any type seen as rows of float or double.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <type_traits>

#include "kernels/types.h"

namespace engine::cpu {

template <class Function>
void dispatch(Type type, Function&& function) {
  switch (type) {
    case Type::fp64: return function(Tag<double>{});
    case Type::fp32: return function(Tag<float>{});
    case Type::fp16: return function(Tag<c10::Half>{});
    case Type::bf16: return function(Tag<c10::BFloat16>{});
  }
}

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// `count` values from `offset` on, as Real: in place where they have that type, and otherwise converted into `buffer`.
template <class Real>
const Real* read(const Values& values, int64_t offset, int64_t count, Real* buffer) {
  const Real* result = buffer;
  dispatch(values.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const T* from = static_cast<const T*>(values.data) + offset;
    if constexpr (std::is_same_v<T, Real>) {
      result = from;
    } else {
      for (int64_t i = 0; i < count; ++i) buffer[i] = Real(Wide<T>(from[i]));
    }
  });
  return result;
}

template <class Real>
void write(const Destination& to, int64_t offset, int64_t count, const Real* from) {
  dispatch(to.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    T* into = static_cast<T*>(to.data) + offset;
    if (to.accumulate) {
      for (int64_t i = 0; i < count; ++i) into[i] = T(Wide<T>(into[i]) + Wide<T>(from[i]));
    } else {
      for (int64_t i = 0; i < count; ++i) into[i] = T(Wide<T>(from[i]));
    }
  });
}

// The fewest rows of this width that are worth a thread.
inline int64_t row_grain(int64_t columns) { return std::max<int64_t>(1, 16384 / std::max<int64_t>(columns, 1)); }

// Runs `body(part, first_row, end_row)` for `parts` fixed shares of the rows, so that sums kept by part do not depend
// on the number of threads.
template <class Body>
void for_each_part(int64_t rows, int64_t parts, const Body& body) {
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(part, rows * part / parts, rows * (part + 1) / parts);
  });
}

}  // namespace engine::cpu
