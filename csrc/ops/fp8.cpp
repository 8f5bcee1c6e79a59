#include "ops/fp8.h"

#include <algorithm>

namespace engine::ops {
namespace {

void round_rows(const Tensor& values, const Fp8& into, bool has_scales) {
  launch_on_hopper_or_cpu(kernels::RoundRows{type_of(values), into.format, values.size(0), values.size(1),
                                             pointer(values), into.matrix(), has_scales, into.estimate().fits},
                          values.device());
}

}  // namespace

Fp8 Fp8::empty(int64_t tokens, int64_t columns, Fp8Format format, const Context& context, const Tensor& rows) {
  return {context.take({tokens, columns}, at::kByte),
          rows.defined() ? rows : context.temporary({tokens, 2}, at::kFloat), format};
}

Fp8 rounded(const Operand& matrix, Fp8Format format, const Context& context, const Tensor& rows) {
  const auto& [values, fp8] = matrix;
  if (!fp8) {
    const Fp8 result = Fp8::empty(values.size(0), values.size(1), format, context, rows);
    return round_rows(dense(values), result, rows.defined()), result;
  }
  if (fp8.fits.defined()) {
    if (context.device.is_cpu()) round_rows(values, fp8, true);  // as the kernel that made them does on Hopper
    round_rows(values, fp8, false);
  }
  return {fp8.bytes, fp8.rows, format};
}

void round_into(const Fp8& into, const Tensor& values) { round_rows(values, into, true); }

std::vector<Fp8Copy> rounded(at::TensorList weights, const Context& context) {
  std::vector<Fp8Copy> results;
  std::vector<Tensor> parts;
  std::vector<kernels::Fp8Copy> copies;
  for (const Tensor& weight : weights) {
    const int count = ceil_div(weight.numel(), kernels::kFp8Part);
    const auto& [bytes, range] =
        results.emplace_back(Fp8Copy{context.take(weight.sizes(), at::kByte), context.temporary({4}, at::kFloat)});
    parts.push_back(context.temporary({count, 2}, at::kFloat));
    copies.push_back({pointer(weight), pointer<uint8_t>(bytes), pointer<kernels::Fp8Range>(range),
                      pointer<kernels::Fp8Extent>(parts.back()), weight.numel(), int(weight.size(1)), count});
  }
  if (!weights.empty()) round_weights(copies, type_of(weights[0]), false, context.device);
  return results;
}

void round_weights(at::ArrayRef<kernels::Fp8Copy> copies, Type type, bool written, at::Device device) {
  while (!copies.empty()) {
    kernels::RoundWeights kernel{type, written, std::min<int>(copies.size(), kernels::RoundWeights::kMost)};
    std::copy_n(copies.begin(), kernel.count, kernel.copies);
    launch_on_hopper_or_cpu(kernel, device);
    copies = copies.slice(kernel.count);
  }
}

Tensor Transposes::add(const Tensor& bytes, int64_t padded_rows, const Context& context, const Tensor& shares) {
  auto& [kernel, held] = waiting_;
  if (kernel.count == kernels::Transpose::kMost) run();
  const Tensor result = context.take({bytes.size(1), padded_rows}, at::kByte);
  kernel.jobs[kernel.count++] = {pointer<uint8_t>(bytes), pointer<uint8_t>(result), pointer<uint16_t>(shares),
                                 int(bytes.size(0)),      int(padded_rows),         int(bytes.size(1))};
  held.insert(held.end(), {bytes, shares, result});
  return result;
}

void Transposes::run() {
  const auto [kernel, held] = take();
  if (kernel.count) launch_on_hopper_or_cpu(kernel, held.front().device());
}

}  // namespace engine::ops
