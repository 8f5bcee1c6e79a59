#include "layer/weights.h"

namespace engine {

Weights::Weights(const Parameters& parameters, const ParameterLayout& layout, const LayerConfig& config,
                 at::ScalarType type, at::Device device, ops::Converter& converter, bool with_matrices)
    : config_(config) {
  parameters.check(layout, device);
  for (size_t i = 0; i < kParameters; ++i) {
    const at::ArrayRef<Tensor> parts = parameters.parts_of(i);
    if (parts.empty() || (!with_matrices && layout[i].role == Parameter::Role::weight)) continue;
    const bool of_norm = layout[i].role == Parameter::Role::scale || layout[i].role == Parameter::Role::shift;
    tensors_[i] = converter.joined(parts, of_norm && parts[0].scalar_type() == at::kFloat ? at::kFloat : type);
  }
}

}  // namespace engine
