#include "layer/adapters.h"

#include <algorithm>

#include "ops/norm.h"
#include "support/dropout.h"

namespace engine {

Adapters::Adapters(const Call& call, const ParameterLayout& layout, ops::Converter& converter,
                   const ops::Context& context) {
  const Parameters& parameters = call.parameters;
  if (parameters.adapters.empty()) return;
  arrange(call, layout);
  allocate(call, layout, context);
  for (size_t i = 0; i < places_.size(); ++i) {
    const Joined& joined = joined_[parameters.adapters[i].step];
    const auto [group, first_rank, first_row] = places_[i];
    converter.insert(parameters.tensors[parameters.a_of(i)], {joined.groups[group].down, first_rank});
    converter.insert(parameters.tensors[parameters.b_of(i)], {joined.up, first_row, first_rank},
                     parameters.adapters[i].scale);
  }
}

void Adapters::arrange(const Call& call, const ParameterLayout& layout) {
  const Parameters& parameters = call.parameters;
  std::array<int64_t, kSteps> ranks{};
  for (size_t i = 0; i < parameters.adapters.size(); ++i) {
    const Adapter& adapter = parameters.adapters[i];
    const auto site = ops::DropoutSite(uint32_t(ops::DropoutSite::first_adapter) + i);
    const Dropout dropout = ops::dropout_at(site, adapter.dropout, call.dropout_key, call.x.device(),
                                            adapter.step == kQkv ? Tensor() : call.rows);
    std::vector<Group>& groups = joined_[adapter.step].groups;
    const auto shares = [&](const Group& group) { return !dropout.key && !group.dropout.key; };
    const size_t group = std::find_if(groups.begin(), groups.end(), shares) - groups.begin();
    if (group == groups.size()) groups.push_back({dropout, {}});
    places_.push_back(
        {group, ranks[adapter.step], weight_of(layout, adapter.step).first_row_of(adapter.block.value_or(0))});
    ranks[adapter.step] += parameters.tensors[parameters.a_of(i)].size(0);
  }
}

// In one buffer, so that one launch writes all the zeros.
void Adapters::allocate(const Call& call, const ParameterLayout& layout, const ops::Context& context) {
  c10::SmallVector<std::pair<Tensor*, std::array<int64_t, 2>>, 8> matrices;
  for (size_t step = 0; step < kSteps; ++step) {
    if (!are_on(Step(step))) continue;
    const int64_t rank = call.parameters.joined_rank(Step(step));
    const Parameter& weight = weight_of(layout, Step(step));
    matrices.push_back({&joined_[step].up, {weight.rows(), rank}});
    for (Group& group : joined_[step].groups) matrices.push_back({&group.down, {rank, weight.columns}});
  }
  int64_t size = 0;
  for (const auto& [matrix, shape] : matrices) size += shape[0] * shape[1];
  const Tensor buffer = context.take({size}, call.type).zero_();
  for (const auto& [matrix, shape] : matrices) {
    size -= shape[0] * shape[1];
    *matrix = ops::part_of(buffer, size * buffer.element_size(), shape, call.type);
  }
}

Tensor Adapters::lowered(Step step, const Tensor& x, const ops::Context& context) const {
  Tensor low;
  for (const auto& [dropout, down] : joined_[step].groups) {
    low = ops::linear_add(ops::dropped(x, dropout, context), down, low, context);
  }
  return low;
}

Tensor Adapters::added(Step step, const Tensor& low, const Tensor& output, const ops::Context& context) const {
  return ops::linear_add(low, joined_[step].up, output, context);
}

AdapterGradients::AdapterGradients(const Adapters& adapters, const Parameters& parameters,
                                   const GradientRequest& request, const ops::Context& context)
    : adapters_(adapters), parameters_(parameters), request_(request), context_(context) {
  for (size_t i = 0; i < parameters.adapters.size(); ++i) {
    OfStep& own = of_[parameters.adapters[i].step];
    own.down_wanted |= request.wanted[parameters.a_of(i)], own.up_wanted |= request.wanted[parameters.b_of(i)];
  }
}

const Tensor& AdapterGradients::d_low(Step step, const Tensor& d_output) {
  Tensor& known = of_[step].d_low;
  if (!known.defined()) known = ops::linear_input_gradient(d_output, adapters_.joined_[step].up, {}, context_);
  return known;
}

Tensor AdapterGradients::through(Step step, const Tensor& d_output, Tensor addend) {
  for (const auto& [dropout, down] : adapters_.joined_[step].groups) {
    const Tensor d_x =
        ops::linear_input_gradient(d_low(step, d_output), down, dropout.key ? Tensor() : addend, context_);
    addend = dropout.key ? ops::dropout_add_norm(d_x, addend, {}, dropout, true, context_).sum : d_x;
  }
  return addend;
}

void AdapterGradients::add_products(Step step, const Tensor& d_output, const Tensor& x, const Tensor& low,
                                    ops::WeightProducts& products) {
  const Adapters::Joined& joined = adapters_.joined_[step];
  OfStep& own = of_[step];
  if (own.up_wanted) products.add(d_output, low, {own.d_up = context_.take(joined.up.sizes(), at::kFloat)});
  if (!own.down_wanted) return;
  for (const auto& [dropout, down] : joined.groups) {
    own.d_down.push_back(context_.take(down.sizes(), at::kFloat));
    products.add(d_low(step, d_output), ops::dropped(x, dropout, context_), {own.d_down.back()});
  }
}

void AdapterGradients::extract(WeightGradients& gradients, ops::Converter& converter) const {
  for (size_t i = 0; i < parameters_.adapters.size(); ++i) {
    const Adapter& adapter = parameters_.adapters[i];
    const OfStep& own = of_[adapter.step];
    const auto [group, first_rank, first_row] = adapters_.places_[i];
    const size_t a = parameters_.a_of(i), b = parameters_.b_of(i);
    if (request_.wanted[a]) converter.extract({own.d_down[group], first_rank}, gradients.place_for(a, "an adapter"));
    if (request_.wanted[b]) {
      converter.extract({own.d_up, first_row, first_rank}, gradients.place_for(b, "an adapter"), adapter.scale);
    }
  }
}

}  // namespace engine
