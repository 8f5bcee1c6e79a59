#include "layer/weights.h"

namespace engine {

Weights::Weights(const Call& call, const ParameterLayout& layout, const LayerConfig& config, ops::Converter& converter,
                 bool with_matrices)
    : config_(config) {
  call.parameters.check(layout, call.x.device());
  for (size_t i = 0; i < layout.size(); ++i) {
    const Parameter& parameter = layout[i];
    const at::ArrayRef<Tensor> parts = call.parameters.parts_of(i);
    OfStep& own = of_[parameter.step];
    const bool is_matrix = parameter.role == Parameter::Role::weight;
    if (is_matrix) own.fp8_copy = call.fp8_copy_of(i);
    if (parts.empty() || (is_matrix && (!with_matrices || own.fp8_copy))) continue;
    const bool of_norm = parameter.role == Parameter::Role::scale || parameter.role == Parameter::Role::shift;
    const bool in_fp32 = parameter.step == kQkNorm || (of_norm && parts[0].scalar_type() == at::kFloat);
    (parameter.is_added() ? own.bias : own.weight) = converter.joined(parts, in_fp32 ? at::kFloat : call.type);
  }
}

}  // namespace engine
