#include "layer/weights.h"

namespace engine {

Weights::Weights(const Call& call, const ParameterLayout& layout, const LayerConfig& config, ops::Converter& converter,
                 bool with_matrices)
    : config_(config) {
  call.parameters.check(layout, call.x.device());
  for (size_t i = 0; i < kParameters; ++i) {
    const at::ArrayRef<Tensor> parts = call.parameters.parts_of(i);
    const bool is_matrix = layout[i].role == Parameter::Role::weight;
    if (parts.empty() || (is_matrix && (!with_matrices || call.fp8_copy_of(Step(i / 2))))) continue;
    const bool of_norm = layout[i].role == Parameter::Role::scale || layout[i].role == Parameter::Role::shift;
    tensors_[i] = converter.joined(parts, of_norm && parts[0].scalar_type() == at::kFloat ? at::kFloat : call.type);
  }
}

}  // namespace engine
