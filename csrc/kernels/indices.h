// Token ids and labels, in either of the integer types that batches come in.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct Indices {
  const void* data = nullptr;
  bool is_int64 = true;

  HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

}  // namespace engine::kernels
