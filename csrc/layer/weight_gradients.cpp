#include "layer/weight_gradients.h"

#include <algorithm>

namespace engine {
namespace {

int64_t room_for(at::IntArrayRef shape) { return shape.size() == 1 ? round_up(shape[0], 4) : 0; }

}  // namespace

WeightGradients::WeightGradients(const Parameters& parameters, const ParameterLayout& layout,
                                 const GradientRequest& request, at::ScalarType type, const ops::Context& context)
    : parameters_(parameters),
      layout_(layout),
      request_(request),
      type_(type),
      context_(context),
      results_(parameters.tensors.size()) {
  TORCH_INTERNAL_ASSERT(request.wanted.size() == results_.size());
  for (const Parameter& parameter : layout) room_ += request.may_share ? room_for(parameter.shape()) : 0;
  for (size_t row = 0; row < layout.size(); ++row) of_row(row) = whole(row);
}

ops::Gradient& WeightGradients::of_row(size_t row) {
  GradientPair& pair = pairs_[layout_[row].step];
  return layout_[row].is_added() ? pair.bias : pair.weight;
}

at::ScalarType WeightGradients::type_for(const Tensor& parameter) const {
  return parameter.scalar_type() == at::kFloat ? at::kFloat : type_;
}

Tensor WeightGradients::take(at::IntArrayRef shape, at::ScalarType type) {
  const int64_t needed = room_for(shape);
  if (type != at::kFloat || !needed || needed > room_) return context_.take(shape, type);
  if (!vectors_.defined()) vectors_ = context_.take({room_}, at::kFloat);
  room_ -= needed;
  return ops::part_of(vectors_, room_ * sizeof(float), shape, at::kFloat);
}

ops::Gradient WeightGradients::destination_of(size_t tensor, const char* name) const {
  if (request_.destinations.empty() || !request_.destinations.at(tensor)) return {};
  const Tensor& into = *request_.destinations[tensor];
  const at::IntArrayRef shape = parameters_.tensors[tensor].sizes();
  TORCH_CHECK_VALUE(into.sizes() == shape && into.scalar_type() == at::kFloat && into.is_contiguous() &&
                        into.device() == context_.device,
                    "the gradient of ", name, " must be a contiguous torch.float32 ", shape, " on ", context_.device,
                    "; got ", into.toString(), " ", into.sizes());
  return {into, request_.overwrites.empty() || !request_.overwrites.at(tensor)};
}

ops::Gradient WeightGradients::place_for(size_t tensor, const char* name) {
  if (const ops::Gradient destination = destination_of(tensor, name)) return destination;
  const Tensor& parameter = parameters_.tensors[tensor];
  return {results_[tensor] = take(parameter.sizes(), type_for(parameter))};
}

ops::Gradient WeightGradients::whole(size_t parameter) {
  const size_t first = parameters_.first_of(parameter), parts = parameters_.parts[parameter];
  const auto wanted = request_.wanted.begin() + first;
  if (std::count(wanted, wanted + parts, true) == 0) return {};
  if (parts == 1) return place_for(first, layout_[parameter].name);
  // A destination is fp32 even where the call reads a half-precision copy.
  const bool adds = !request_.destinations.empty();
  return {take(layout_[parameter].shape(), adds ? at::kFloat : type_for(parameters_.tensors[first]))};
}

void WeightGradients::split(size_t parameter, const Tensor& whole, ops::Converter& converter) {
  const size_t first = parameters_.first_of(parameter), parts = parameters_.parts[parameter];
  const char* name = layout_[parameter].name;
  for (size_t part = 0; parts > 1 && part < parts; ++part) {
    const size_t tensor = first + part;
    if (!request_.wanted[tensor]) continue;
    const at::IntArrayRef shape = parameters_.tensors[tensor].sizes();
    const int64_t first_row = layout_[parameter].first_row_of(part);
    if (request_.may_share && !destination_of(tensor, name)) {
      results_[tensor] = ops::part_of(whole, whole.nbytes() / whole.size(0) * first_row, shape, whole.scalar_type());
    } else {
      converter.extract({whole, first_row}, place_for(tensor, name));
    }
  }
}

std::vector<Tensor> WeightGradients::finish(ops::Converter& converter) {
  for (size_t row = 0; row < layout_.size(); ++row) split(row, of_row(row).into, converter);
  return std::move(results_);
}

}  // namespace engine
