// From a rate and a key tensor to what the kernels take.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/dropout.h"
#include "support/context.h"

namespace engine::ops {

enum class DropoutSite : uint32_t { attention, attention_output, output, embedding, activation, first_adapter };

// `key` is one int64 on `device`, or undefined for no dropout. The scale follows the rate really used.
// `tokens`, if defined, has the token of each row, in contiguous int64.
inline Dropout dropout_at(DropoutSite site, double rate, const Tensor& key, at::Device device,
                          const Tensor& tokens = {}) {
  if (!key.defined() || rate <= 0) return {};
  TORCH_CHECK_VALUE(key.scalar_type() == at::kLong && key.numel() == 1 && key.device() == device,
                    "the dropout key must be one int64 on ", device, "; got ", key.sizes(), " on ", key.device());
  constexpr long steps = 1 << kDropoutBits;
  const long threshold = std::clamp(std::lround(rate * steps), 1L, steps - 1);
  Dropout dropout{pointer<uint64_t>(key), uint32_t(site), uint32_t(threshold),
                  float(double(steps) / (steps - threshold))};
  for (int i = 0; i < kDropoutBits; ++i) dropout.zero_digits[i] = (threshold >> i & 1) ? 0 : ~0u;
  if (tokens.defined()) dropout.tokens = pointer<int64_t>(tokens), dropout.rows = tokens.numel();
  return dropout;
}

}  // namespace engine::ops
