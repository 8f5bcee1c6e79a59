#include "layer/parameters.h"

#include <algorithm>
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
  TORCH_CHECK_VALUE(parts.size() == 1 || parts.size() == parameter.blocks.size(), parameter.name, " cannot come in ",
                    parts.size(), " parts");
  at::DimVector shape = parameter.shape();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts.size() > 1) shape[0] = parameter.blocks[i];
    TORCH_CHECK_VALUE(parts[i].sizes() == at::IntArrayRef(shape), parts.size() > 1 ? "a part of " : "", parameter.name,
                      " must be ", at::IntArrayRef(shape), "; got ", parts[i].sizes());
    check_tensor(parts[i], parameter.name, device);
  }
}

void check_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b, const ParameterLayout& layout,
                   at::Device device) {
  const Parameter& weight = weight_of(layout, adapter.step);
  const int blocks = weight.blocks.size();
  TORCH_CHECK_VALUE(!adapter.block || (blocks > 1 && *adapter.block < blocks), "an adapter on a half of ", weight.name,
                    " needs a gated activation");
  const int64_t in = weight.columns, out = adapter.block ? weight.blocks[*adapter.block] : weight.rows();
  TORCH_CHECK_VALUE(
      a.dim() == 2 && b.dim() == 2 && a.size(0) > 0 && a.size(0) == b.size(1) && a.size(1) == in && b.size(0) == out,
      "this adapter on ", weight.name, " must be [rank, ", in, "] and [", out, ", rank]; got ", a.sizes(), " and ",
      b.sizes());
  check_tensor(a, "an adapter", device), check_tensor(b, "an adapter", device);
}

}  // namespace

ParameterLayout parameter_layout(const LayerConfig& config) {
  using Role = Parameter::Role;
  const kernels::AttentionShape attention = config.attention_shape();
  const int64_t hidden = config.hidden_size, inner = config.intermediate_size;
  const at::DimVector qkv{attention.q_width(), attention.kv_width(), attention.kv_width()};
  const at::DimVector wide(is_gated(config.activation) ? 2 : 1, inner);
  const bool shifts = config.norm_bias && !config.is_rms();
  ParameterLayout layout{{"attn_qkvw", kQkv, Role::weight, qkv, hidden},
                         {"attn_qkvb", kQkv, Role::bias, qkv, 0, config.attention_bias},
                         {"attn_ow", kAttentionOutput, Role::weight, {hidden}, attention.q_width()},
                         {"attn_ob", kAttentionOutput, Role::bias, {hidden}, 0, config.attention_bias},
                         {"attn_nw", kAttentionNorm, Role::scale, {hidden}, 0},
                         {"attn_nb", kAttentionNorm, Role::shift, {hidden}, 0, shifts},
                         {"inter_w", kIntermediate, Role::weight, wide, hidden},
                         {"inter_b", kIntermediate, Role::bias, wide, 0, config.mlp_bias},
                         {"output_w", kOutput, Role::weight, {hidden}, inner},
                         {"output_b", kOutput, Role::bias, {hidden}, 0, config.mlp_bias},
                         {"norm_w", kOuterNorm, Role::scale, {hidden}, 0, config.has_outer_norm()},
                         {"norm_b", kOuterNorm, Role::shift, {hidden}, 0, shifts && config.has_outer_norm()}};
  if (config.qk_norm) layout.push_back({"qk_nw", kQkNorm, Role::scale, at::DimVector(2, attention.head_size), 0});
  if (config.max_relative_positions) {
    layout.push_back({"the projected relative_embeddings",
                      kPositions,
                      Role::input,
                      {2 * int64_t(config.buckets().span)},
                      attention.qkv_width()});
  }
  return layout;
}

size_t row_of(const ParameterLayout& layout, Step step, Parameter::Role role) {
  const auto fits = [&](const Parameter& parameter) { return parameter.step == step && parameter.role == role; };
  const auto found = std::find_if(layout.begin(), layout.end(), fits);
  TORCH_INTERNAL_ASSERT(found != layout.end());
  return found - layout.begin();
}

int64_t Parameter::first_row_of(size_t block) const {
  return std::accumulate(blocks.begin(), blocks.begin() + block, int64_t(0));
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
  TORCH_INTERNAL_ASSERT(parts.size() == layout.size() &&
                        tensors.size() == first_of(parts.size()) + 2 * adapters.size());
  for (size_t i = 0; i < layout.size(); ++i) check_parts(layout[i], parts_of(i), device);
  for (size_t i = 0; i < adapters.size(); ++i)
    check_adapter(adapters[i], tensors[a_of(i)], tensors[b_of(i)], layout, device);
}

}  // namespace engine
