#include "layer/weights.h"

#include "ops/convert.h"

namespace engine {

Weights Weights::from(const Parameters& parameters, const ParameterLayout& layout, const LayerConfig& config,
                      at::ScalarType type, const ops::Context& context) {
  parameters.check(layout, context.device);
  ops::Converter converter(context);
  const auto joined = [&](size_t index, bool may_stay_fp32) {
    const at::ArrayRef<Tensor> parts = parameters.parts_of(index);
    if (parts.empty()) return Tensor();
    return converter.joined(parts, may_stay_fp32 && parts[0].scalar_type() == at::kFloat ? at::kFloat : type);
  };
  const auto linear = [&](Step step) { return ops::Linear{joined(2 * step, false), joined(2 * step + 1, false)}; };
  const auto norm = [&](Step step) {
    return ops::Norm{joined(2 * step, true), joined(2 * step + 1, true), config.layer_norm_eps};
  };
  Weights weights{linear(kQkv),          linear(kAttentionOutput), norm(kAttentionNorm),
                  linear(kIntermediate), linear(kOutput),          norm(kOuterNorm)};
  converter.run();
  return weights;
}

}  // namespace engine
