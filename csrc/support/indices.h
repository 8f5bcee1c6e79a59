// From a tensor of ids or labels to what the kernels take.
#pragma once

#include "kernels/indices.h"
#include "support/context.h"

namespace engine::ops {

// The values are checked against [least, limit) on the CPU only, where that costs no wait.
inline kernels::Indices indices(const Tensor& tensor, const char* name, int64_t count, int64_t least, int64_t limit,
                                at::Device device) {
  const bool is_int64 = tensor.scalar_type() == at::kLong;
  TORCH_CHECK_TYPE(is_int64 || tensor.scalar_type() == at::kInt, name, " must be int32 or int64; got ",
                   name_of(tensor.scalar_type()));
  TORCH_CHECK_VALUE(tensor.numel() == count && tensor.device() == device, name, " must be ", count, " numbers on ",
                    device, "; got ", tensor.sizes(), " on ", tensor.device());
  TORCH_CHECK_VALUE(tensor.is_contiguous(), name, " must be contiguous");
  const kernels::Indices result{tensor.data_ptr(), is_int64};
  for (int64_t i = 0; device.is_cpu() && i < count; ++i) {
    TORCH_CHECK_VALUE(least <= result[i] && result[i] < limit, name, " must be below ", limit, " and at least ", least,
                      "; got ", result[i]);
  }
  return result;
}

}  // namespace engine::ops
