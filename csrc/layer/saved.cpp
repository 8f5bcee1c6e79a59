#include "layer/saved.h"

namespace engine {

bool Fp8Saved::has_input(const LayerConfig& config, const Call& call, Step step) {
  if (!call.fp8 || call.parameters.joined_rank(step)) return false;
  return !(step == kOutput ? config.recomputes_activation() : config.normalize_invertible);
}

void Saved::drop_unneeded(const LayerConfig& config) {
  (config.pre_layer_norm ? outer_norm.sum : outer_norm.output).reset();
  if (config.normalize_invertible) outer_norm.output.reset(), attention_norm.sum.reset();
  if (config.recomputes_activation() || fp8.of[kOutput].input.defined()) activated.output.reset();
  if (fp8.of[kQkv].input.defined()) outer_norm.output.reset();
  if (fp8.of[kIntermediate].input.defined()) attention_norm.output.reset();
}

c10::SmallVector<Tensor*, 36> Saved::all() {
  c10::SmallVector<Tensor*, 36> tensors{
      &outer_norm.sum,        &outer_norm.output,         &outer_norm.statistics, &qkv.values,
      &attended.output,       &attended.log_sum_exp,      &attended.library_seed, &attention_norm.sum,
      &attention_norm.output, &attention_norm.statistics, &activated.kept,        &activated.output};
  for (const Step step : kLinearSteps) {
    auto& [rows, input, weight] = fp8.of[step];
    tensors.append({&low[step], &rows, &input, &weight.bytes, &weight.range});
  }
  tensors.push_back(&qkv.unnormed);
  return tensors;
}

std::vector<std::optional<Slot>> Saved::layout(const LayerConfig& config, const Call& call) {
  const ops::AttentionPath path = call.choose_attention(config).path;
  const auto rows = [&](int64_t width) { return Slot{{Slot::kTokens, width}, call.type}; };
  const auto when = [](bool kept, const Slot& slot) { return kept ? std::optional(slot) : std::nullopt; };
  const Slot hidden = rows(config.hidden_size), sum{hidden.shape, call.x.scalar_type()};
  const Slot statistics{{Slot::kTokens, 2}, at::kFloat};
  const auto in_fp8 = [&](Step step) { return Fp8Saved::has_input(config, call, step); };
  const bool whole_norms = !config.normalize_invertible;
  std::vector<std::optional<Slot>> slots{
      when(whole_norms && !config.pre_layer_norm, sum),
      when(whole_norms && config.has_input_norm() && !in_fp8(kQkv), hidden),
      when(config.has_outer_norm(), statistics),
      rows(config.attention_shape().qkv_width()),
      rows(config.attention_shape().q_width()),
      Slot{{config.heads, Slot::kTokens}, at::kFloat},
      when(ops::in_library(path), {{2}, at::kLong, path == ops::AttentionPath::efficient}),
      when(whole_norms, sum),
      when(!in_fp8(kIntermediate), hidden),
      statistics,
      rows(config.pre_activation_size()),
      when(!config.recomputes_activation() && !in_fp8(kOutput), rows(config.intermediate_size))};
  const ParameterLayout parameters = parameter_layout(config);
  for (const Step step : kLinearSteps) {
    const int64_t rank = call.parameters.joined_rank(step);
    const int64_t out = weight_of(parameters, step).rows(), in = weight_of(parameters, step).columns;
    slots.insert(slots.end(), {when(rank, rows(rank)), when(call.fp8, statistics),
                               when(in_fp8(step), {{in, Slot::kPaddedTokens}, at::kByte}),
                               when(call.fp8, {{in, out}, at::kByte}), when(call.fp8, {{4}, at::kFloat})});
  }
  slots.push_back(when(config.qk_norm, rows(config.attention_shape().qk_width())));
  return slots;
}

void Saved::move_onto(std::vector<Tensor>& list) {
  const auto slots = all();
  list.reserve(list.size() + slots.size());
  for (Tensor* tensor : slots) list.push_back(std::move(*tensor));
}

Saved Saved::from(at::ArrayRef<Tensor> list) {
  Saved saved;
  const auto slots = saved.all();
  TORCH_INTERNAL_ASSERT(list.size() == slots.size());
  // A saved-tensor hook, such as one that offloads, may hand them back with other strides.
  for (size_t i = 0; i < slots.size(); ++i) {
    if (list[i].defined()) *slots[i] = ops::dense(list[i]);
  }
  return saved;
}

}  // namespace engine
