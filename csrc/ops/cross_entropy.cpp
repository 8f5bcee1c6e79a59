#include "ops/cross_entropy.h"

#include <algorithm>

#include "kernels/cross_entropy.h"
#include "ops/column_sums.h"
#include "support/indices.h"

namespace engine::ops {
namespace {

void check_operands(const Tensor& x, const Linear& weights, int64_t classes) {
  const auto& [weight, bias] = weights;
  TORCH_CHECK_TYPE(type_of(x) != Type::fp64, "the loss is computed from fp32, fp16 or bf16; got torch.float64");
  TORCH_CHECK_VALUE(x.dim() == 2 && weight.dim() == 2 && weight.size(1) == x.size(1) &&
                        (!bias.defined() || bias.numel() == weight.size(0)),
                    "the input, weight and bias must be [rows, in], [out, in] and [out]; got ", x.sizes(), ", ",
                    weight.sizes(), " and ", bias.defined() ? bias.sizes() : at::IntArrayRef());
  for (const Tensor& parameter : {weight, bias}) {
    if (!parameter.defined()) continue;
    TORCH_CHECK_VALUE(parameter.device() == x.device() && parameter.scalar_type() == x.scalar_type(),
                      "the weight and bias must be ", name_of(x.scalar_type()), " on ", x.device(), "; got ",
                      name_of(parameter.scalar_type()), " on ", parameter.device());
  }
  TORCH_CHECK_VALUE(0 < classes && classes <= weight.size(0), "classes must be from 1 to ", weight.size(0), "; got ",
                    classes);
}

kernels::Indices labels_of(const Tensor& x, const Tensor& labels, int64_t classes) {
  return indices(labels, "labels", x.size(0), INT32_MIN, classes, x.device());
}

}  // namespace

Scores linear_cross_entropy(const Tensor& x, const Linear& weights, const Tensor& labels, int64_t classes,
                            const Context& context) {
  check_operands(x, weights, classes);
  const int64_t rows = x.size(0), columns = weights.weight.size(0);
  Scores scores{linear(x, weights, context), context.take({rows, 3}, at::kFloat), context.take({3}, at::kFloat)};
  launch(kernels::CrossEntropy{values(scores.logits), labels_of(x, labels, classes),
                               pointer<kernels::RowScore>(scores.of_rows), pointer<kernels::Score>(scores.total), rows,
                               columns, classes},
         context.device);
  return scores;
}

Tensor linear_cross_entropy_gradient(const Tensor& d_loss, const Tensor& x, const Tensor& weight, const Tensor& labels,
                                     int64_t classes, const Scores& scores, const Gradient& d_weight,
                                     const Gradient& d_bias, const Context& context) {
  const int64_t rows = x.size(0), columns = weight.size(0), parts = std::clamp<int64_t>(rows / 32, 1, 32);
  Tensor partials = context.temporary({parts, 1, columns}, at::kFloat);
  launch(kernels::CrossEntropyGradient{destination({scores.logits}), labels_of(x, labels, classes),
                                       pointer<kernels::RowScore>(scores.of_rows),
                                       pointer<kernels::Score>(scores.total), d_loss.const_data_ptr<float>(),
                                       pointer<float>(partials), rows, columns, classes, parts},
         context.device);
  finish_sums(partials, d_bias, context);
  linear_weight_gradient(scores.logits, x, d_weight, context);
  return linear_input_gradient(scores.logits, weight, {}, context);
}

}  // namespace engine::ops
