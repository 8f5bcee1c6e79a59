#include "layer/saved.h"

namespace engine {

std::array<Tensor*, 16> Saved::all() {
  return {&outer_norm.sum,
          &outer_norm.output,
          &outer_norm.statistics,
          &qkv,
          &attended.output,
          &attended.log_sum_exp,
          &attended.library_seed,
          &attention_norm.sum,
          &attention_norm.output,
          &attention_norm.statistics,
          &activated.kept,
          &activated.output,
          &low[kQkv],
          &low[kAttentionOutput],
          &low[kIntermediate],
          &low[kOutput]};
}

std::vector<std::optional<Slot>> Saved::layout(const LayerConfig& config, const Call& call) {
  const ops::AttentionPath path = call.choose_attention(config).path;
  const auto rows = [&](int64_t width) { return Slot{{Slot::kTokens, width}, call.type}; };
  const auto when = [](bool kept, const Slot& slot) { return kept ? std::optional(slot) : std::nullopt; };
  const Slot hidden = rows(config.hidden_size), sum{hidden.shape, call.x.scalar_type()};
  const Slot statistics{{Slot::kTokens, 2}, at::kFloat};
  const auto low = [&](Step step) {
    const int64_t rank = call.parameters.joined_rank(step);
    return when(rank, rows(rank));
  };
  const bool whole_norms = !config.normalize_invertible;
  return {when(whole_norms && !config.pre_layer_norm, sum),
          when(whole_norms && config.has_input_norm(), hidden),
          when(config.has_outer_norm(), statistics),
          rows(3 * config.hidden_size),
          hidden,
          Slot{{config.heads, Slot::kTokens}, at::kFloat},
          when(ops::in_library(path), {{2}, at::kLong, path == ops::AttentionPath::efficient}),
          when(whole_norms, sum),
          hidden,
          statistics,
          rows(config.pre_activation_size()),
          when(!config.recomputes_activation(), rows(config.intermediate_size)),
          low(kQkv),
          low(kAttentionOutput),
          low(kIntermediate),
          low(kOutput)};
}

OptionalTensors Saved::flatten() {
  OptionalTensors flat;
  for (const Tensor* tensor : all()) flat.push_back(tensor->defined() ? std::optional(*tensor) : std::nullopt);
  return flat;
}

Saved Saved::from(const OptionalTensors& flat) {
  Saved saved;
  const auto slots = saved.all();
  TORCH_INTERNAL_ASSERT(flat.size() == slots.size());
  // A saved-tensor hook, such as one that offloads, may hand them back with other strides.
  for (size_t i = 0; i < slots.size(); ++i) *slots[i] = ops::dense(flat[i].value_or(Tensor()));
  return saved;
}

}  // namespace engine
