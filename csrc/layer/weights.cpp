#include "layer/weights.h"

#include "ops/convert.h"

namespace engine {
namespace {

struct Parameter {
  const char* name;
  at::DimVector shape;
  bool of_norm = false;
};

std::array<Parameter, Weights::kCount> parameters_of(const LayerConfig& config) {
  const int64_t hidden = config.hidden_size, inner = config.intermediate_size, wide = config.pre_activation_size();
  return {{{"attn_qkvw", {3 * hidden, hidden}},
           {"attn_qkvb", {3 * hidden}},
           {"attn_ow", {hidden, hidden}},
           {"attn_ob", {hidden}},
           {"attn_nw", {hidden}, true},
           {"attn_nb", {hidden}, true},
           {"inter_w", {wide, hidden}},
           {"inter_b", {wide}},
           {"output_w", {hidden, inner}},
           {"output_b", {hidden}},
           {"norm_w", {hidden}, true},
           {"norm_b", {hidden}, true}}};
}

// The tensors that make up parameter `index` of the twelve.
at::ArrayRef<Tensor> parts_of(at::ArrayRef<Tensor> given, size_t index) {
  if (given.size() == Weights::kCount) return given.slice(index, 1);
  TORCH_CHECK_VALUE(given.size() == Weights::kCount + 4, "a layer takes 12 or 16 parameters; got ", given.size());
  return index < 2 ? given.slice(3 * index, 3) : given.slice(index + 4, 1);
}

void check(const Parameter& parameter, at::ArrayRef<Tensor> parts, at::Device device) {
  at::DimVector shape = parameter.shape;
  shape[0] /= parts.size();
  for (const Tensor& part : parts) {
    TORCH_CHECK_VALUE(part.sizes() == at::IntArrayRef(shape), parts.size() > 1 ? "each third of " : "", parameter.name,
                      " must be ", at::IntArrayRef(shape), "; got ", part.sizes());
    TORCH_CHECK_VALUE(part.device() == device, "the input and the weights must be on one device; the input is on ",
                      device, " and ", parameter.name, " on ", part.device());
    TORCH_CHECK_TYPE(part.is_floating_point(), parameter.name, " must be floating-point; got ",
                     ops::name_of(part.scalar_type()));
    ops::check_plain(part, parameter.name);
  }
}

}  // namespace

Weights Weights::from(const std::vector<Tensor>& parameters, const LayerConfig& config, at::ScalarType type,
                      const ops::Context& context) {
  const auto described = parameters_of(config);
  ops::Converter converter(context);
  size_t index = 0;
  const auto next = [&] {
    const Parameter& parameter = described[index];
    const at::ArrayRef<Tensor> parts = parts_of(parameters, index++);
    check(parameter, parts, context.device);
    return converter.joined(parts, parameter.of_norm && parts[0].scalar_type() == at::kFloat ? at::kFloat : type);
  };
  const auto linear = [&] { return ops::Linear{next(), next()}; };
  const auto norm = [&] { return ops::Norm{next(), next(), config.layer_norm_eps}; };
  Weights weights{linear(), linear(), norm(), linear(), linear(), norm()};  // braces evaluate in order
  converter.run();
  return weights;
}

std::array<GradientPair*, Weights::kCount / 2> WeightGradients::pairs() {
  return {&qkv, &attention_output, &attention_norm, &intermediate, &output, &outer_norm};
}

WeightGradients WeightGradients::make(const std::vector<Tensor>& parameters, const std::vector<bool>& wanted,
                                      const OptionalTensors& destinations, const LayerConfig& config,
                                      at::ScalarType type, bool may_share, const ops::Context& context) {
  TORCH_INTERNAL_ASSERT(wanted.size() == Weights::kCount && destinations.size() == Weights::kCount);
  const auto described = parameters_of(config);
  const auto room_of = [&](size_t i) {
    return described[i].shape.size() == 1 ? round_up(described[i].shape[0], 4) : 0;
  };
  int64_t room = 0;
  for (size_t i = 0; i < Weights::kCount; ++i) room += room_of(i);
  Tensor vectors;
  const auto take = [&](size_t i) {
    const bool fp32 = parts_of(parameters, i)[0].scalar_type() == at::kFloat;
    if (!may_share || !fp32 || !room_of(i)) return context.take(described[i].shape, fp32 ? at::kFloat : type);
    if (!vectors.defined()) vectors = context.take({room}, at::kFloat);
    room -= room_of(i);
    return ops::part_of(vectors, room * sizeof(float), described[i].shape, at::kFloat);
  };
  const auto gradient = [&](size_t i) -> ops::Gradient {
    if (!wanted[i]) return {};
    const at::IntArrayRef shape = described[i].shape;
    const std::optional<Tensor>& into = destinations[i];
    if (!into) return {take(i)};
    TORCH_CHECK_VALUE(into->sizes() == shape && into->scalar_type() == at::kFloat && into->is_contiguous() &&
                          into->device() == context.device,
                      "the gradient of ", described[i].name, " must be a contiguous torch.float32 ", shape, " on ",
                      context.device, "; got ", into->toString(), " ", into->sizes());
    return {*into, true};
  };
  WeightGradients gradients;
  size_t index = 0;
  for (GradientPair* pair : gradients.pairs()) *pair = {gradient(index), gradient(index + 1)}, index += 2;
  return gradients;
}

OptionalTensors WeightGradients::returned() {
  OptionalTensors result;
  for (const GradientPair* pair : pairs()) {
    for (const ops::Gradient& gradient : {pair->weight, pair->bias}) {
      result.push_back(gradient && !gradient.accumulate ? std::optional(gradient.into) : std::nullopt);
    }
  }
  return result;
}

}  // namespace engine
