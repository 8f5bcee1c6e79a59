#include "ops/fp8.h"

#include "ops/linear.h"

namespace engine::ops {
namespace {

void round_rows(const Tensor& values, const Fp8& into, bool has_scales) {
  launch_on_hopper_or_cpu(kernels::RoundRows{type_of(values), into.format, values.size(0), values.size(1),
                                             pointer(values), into.matrix(), has_scales},
                          values.device());
}

}  // namespace

Fp8 Fp8::empty(int64_t tokens, int64_t columns, Fp8Format format, const Context& context, const Tensor& rows) {
  return {context.take({tokens, columns}, at::kByte),
          rows.defined() ? rows : context.temporary({tokens, 2}, at::kFloat), format};
}

Fp8 rounded(const Tensor& values, Fp8Format format, const Context& context, const Tensor& rows) {
  const Fp8 result = Fp8::empty(values.size(0), values.size(1), format, context, rows);
  round_rows(dense(values), result, rows.defined());
  return result;
}

void round_into(const Fp8& into, const Tensor& values) { round_rows(values, into, true); }

std::array<Fp8Weight, kFp8Weights> rounded(const std::array<Linear, kFp8Weights>& weights, const Tensor& ranges,
                                           const Context& context) {
  using kernels::Fp8Range, kernels::RoundWeights;
  const Tensor partials = context.temporary({RoundWeights::kCount, RoundWeights::kParts, 4}, at::kFloat);
  RoundWeights kernel{type_of(weights[0].weight), {}, pointer<Fp8Range>(ranges), pointer<Fp8Range>(partials)};
  std::array<Fp8Weight, kFp8Weights> results;
  for (size_t i = 0; i < kFp8Weights; ++i) {
    const auto& [weight, bias] = weights[i];
    results[i] = {context.take(weight.sizes(), at::kByte), kernel.ranges + i, weight.scalar_type(), bias};
    kernel.weights[i] = {pointer(weight), pointer(bias), int(weight.size(0)), int(weight.size(1)),
                         pointer<uint8_t>(results[i].bytes)};
  }
  launch_on_hopper_or_cpu(kernel, context.device);
  return results;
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
