#include "layer/parameters.h"

#include <numeric>

namespace engine {
namespace {

void check_tensor(const Tensor& tensor, const char* name, at::Device device) {
  TORCH_CHECK_VALUE(tensor.device() == device, "the input and the weights must be on one device; the input is on ",
                    device, " and ", name, " on ", tensor.device());
  TORCH_CHECK_TYPE(tensor.is_floating_point(), name, " must be floating-point; got ",
                   ops::name_of(tensor.scalar_type()));
  ops::check_plain(tensor, name);
}

void check_parts(const Parameter& parameter, at::ArrayRef<Tensor> parts, at::Device device) {
  TORCH_CHECK_VALUE(
      parameter.role == Parameter::Role::bias || parameter.present == !parts.empty(), parameter.name,
      parameter.present ? " must be a tensor; got None" : " must be None under this config; got a tensor");
  if (parts.empty()) return;
  TORCH_CHECK_VALUE(parts.size() == 1 || int(parts.size()) == parameter.blocks, parameter.name, " cannot come in ",
                    parts.size(), " parts");
  at::DimVector shape = parameter.shape;
  shape[0] /= parts.size();
  for (const Tensor& part : parts) {
    TORCH_CHECK_VALUE(part.sizes() == at::IntArrayRef(shape), parts.size() > 1 ? "each part of " : "", parameter.name,
                      " must be ", at::IntArrayRef(shape), "; got ", part.sizes());
    check_tensor(part, parameter.name, device);
  }
}

void check_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b, const ParameterLayout& layout,
                   at::Device device) {
  const Parameter& weight = layout.at(2 * adapter.step);
  TORCH_CHECK_VALUE(!adapter.block || (weight.blocks > 1 && *adapter.block < weight.blocks), "an adapter on a half of ",
                    weight.name, " needs a gated activation");
  const int64_t in = weight.shape[1], out = adapter.rows(layout);
  TORCH_CHECK_VALUE(
      a.dim() == 2 && b.dim() == 2 && a.size(0) > 0 && a.size(0) == b.size(1) && a.size(1) == in && b.size(0) == out,
      "this adapter on ", weight.name, " must be [rank, ", in, "] and [", out, ", rank]; got ", a.sizes(), " and ",
      b.sizes());
  check_tensor(a, "an adapter", device), check_tensor(b, "an adapter", device);
}

}  // namespace

ParameterLayout parameter_layout(const LayerConfig& config) {
  using Role = Parameter::Role;
  const int64_t hidden = config.hidden_size, inner = config.intermediate_size, wide = config.pre_activation_size();
  const int halves = wide / inner;
  const bool shifts = config.norm_bias && !config.is_rms();
  return {{{"attn_qkvw", {3 * hidden, hidden}, Role::weight, true, 3},
           {"attn_qkvb", {3 * hidden}, Role::bias, config.attention_bias, 3},
           {"attn_ow", {hidden, hidden}, Role::weight, true},
           {"attn_ob", {hidden}, Role::bias, config.attention_bias},
           {"attn_nw", {hidden}, Role::scale, true},
           {"attn_nb", {hidden}, Role::shift, shifts},
           {"inter_w", {wide, hidden}, Role::weight, true, halves},
           {"inter_b", {wide}, Role::bias, config.mlp_bias, halves},
           {"output_w", {hidden, inner}, Role::weight, true},
           {"output_b", {hidden}, Role::bias, config.mlp_bias},
           {"norm_w", {hidden}, Role::scale, config.has_outer_norm()},
           {"norm_b", {hidden}, Role::shift, shifts && config.has_outer_norm()}}};
}

size_t Parameters::first_of(size_t parameter) const {
  return std::accumulate(parts.begin(), parts.begin() + parameter, size_t(0));
}

int64_t Parameters::joined_rank(Step step) const {
  int64_t rank = 0;
  for (size_t i = 0; i < adapters.size(); ++i) {
    if (adapters[i].step == step) rank += tensors[a_of(i)].sym_size(0).guard_int(__FILE__, __LINE__);
  }
  return round_up(rank, 8);
}

void Parameters::check(const ParameterLayout& layout, at::Device device) const {
  TORCH_INTERNAL_ASSERT(tensors.size() == first_of(kParameters) + 2 * adapters.size());
  for (size_t i = 0; i < kParameters; ++i) check_parts(layout[i], parts_of(i), device);
  for (size_t i = 0; i < adapters.size(); ++i)
    check_adapter(adapters[i], tensors[a_of(i)], tensors[b_of(i)], layout, device);
}

}  // namespace engine
