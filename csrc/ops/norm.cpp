#include "ops/norm.h"

#include <algorithm>

#include "kernels/norm.h"
#include "ops/column_sums.h"

namespace engine::ops {
namespace {

void check_operands(const Tensor& matrix, const Norm& norm, at::ScalarType type) {
  const int64_t columns = matrix.size(1);
  TORCH_CHECK_TYPE(type_of(matrix) != Type::fp64, "the norm takes fp32, fp16 or bf16; got torch.float64");
  TORCH_CHECK_VALUE(columns > 0 && (matrix.is_cpu() || columns <= kernels::kNormMostGpuColumns),
                    "the norm takes at least one column, and on a GPU at most ", kernels::kNormMostGpuColumns, "; got ",
                    columns);
  TORCH_CHECK_VALUE(matrix.size(0) <= INT32_MAX, "the norm takes fewer than 2^31 rows; got ", matrix.size(0));
  TORCH_CHECK_TYPE(type == matrix.scalar_type() || (matrix.scalar_type() == at::kFloat && type != at::kDouble),
                   "a norm of ", name_of(matrix.scalar_type()), " cannot give ", name_of(type));
  for (const Tensor& vector : {norm.scale, norm.shift}) {
    if (!vector.defined()) continue;
    TORCH_CHECK_VALUE(vector.sizes() == at::IntArrayRef(columns) && vector.device() == matrix.device(),
                      "a norm's parameters must be [", columns, "] on ", matrix.device(), "; got ", vector.sizes(),
                      " on ", vector.device());
    TORCH_CHECK_TYPE(vector.scalar_type() == at::kFloat || vector.scalar_type() == type,
                     "a norm's parameters must be torch.float32 or ", name_of(type), "; got ",
                     name_of(vector.scalar_type()));
  }
}

// On a GPU each block sums one part.
int64_t backward_parts(const Tensor& sum) {
  int64_t most = 64;
#ifdef WITH_CUDA
  const int64_t columns = sum.size(1), warps = kernels::has_short_rows(columns, sum.element_size()) ? 16 : 8;
  const int64_t block_warps = kernels::has_narrow_rows(columns) ? 8 : ceil_div(columns, kernels::kNormWarpColumns);
  if (sum.is_cuda()) most = gpu_of(sum.device()).multiprocessors * std::max<int64_t>(1, warps / block_warps);
#endif
  return std::clamp<int64_t>(ceil_div(sum.size(0), 8), 1, most);
}

// On the CPU, the product that reads the values rounds them.
Forms forms_for(const Tensor& matrix, Forms wanted) { return matrix.is_cuda() ? wanted : Forms::values; }

Normed forward(const Tensor& input, const Tensor& residual, at::ScalarType type, const Norm& norm,
               const Dropout& dropout, bool keep_sum, const Context& context) {
  const Tensor& like_sum = residual.defined() ? residual : input;
  check_operands(like_sum, norm, type);
  const int64_t rows = like_sum.size(0), columns = like_sum.size(1);
  Normed result;
  if (keep_sum) result.sum = context.take({rows, columns}, like_sum.scalar_type());
  if (norm.scale.defined()) {
    const Forms forms = forms_for(like_sum, norm.forms);
    if (forms != Forms::fp8) result.output = context.take({rows, columns}, type);
    if (forms != Forms::values) result.fp8 = Fp8::empty(rows, columns, Fp8Format::e4m3, context);
    result.statistics = context.take({rows, 2}, at::kFloat);
  }
  if (rows == 0) return result;
  launch(kernels::NormForward{type_of(type), type_of(like_sum), rows, columns, pointer(input), pointer(residual),
                              dropout, values(norm.scale), values(norm.shift), float(norm.epsilon), norm.centered,
                              pointer(result.sum), pointer(result.output),
                              pointer<kernels::RowStatistics>(result.statistics), result.fp8.matrix()},
         context.device);
  return result;
}

SumGradients backward(const Tensor& d_output, const Tensor& d_bypass, at::ScalarType type, const Normed& normed,
                      const Norm& norm, const Dropout& dropout, const NormGradients& gradients,
                      const Context& context) {
  const Tensor& like_sum = d_bypass.defined() ? d_bypass : normed.sum.defined() ? normed.sum : d_output;
  check_operands(like_sum, norm, type);
  const at::ScalarType sum_type = like_sum.scalar_type();
  const int64_t rows = like_sum.size(0), columns = like_sum.size(1), parts = backward_parts(like_sum);
  const bool has_norm = norm.scale.defined(), inverted = has_norm && !normed.sum.defined();
  const Forms forms = forms_for(like_sum, gradients.forms);
  const bool wants_input = gradients.input && forms != Forms::fp8;
  const bool has_input = wants_input && (dropout.key || type != sum_type);
  const Fp8 fp8 = forms == Forms::values ? Fp8() : Fp8::empty(rows, columns, Fp8Format::e5m2, context);
  const Tensor source = inverted ? normed.output.to(sum_type) : normed.sum;
  const Tensor d_sum = has_norm ? context.take({rows, columns}, sum_type) : Tensor();
  const Tensor d_input = has_input ? context.take({rows, columns}, type) : Tensor();
  const Gradient sums[] = {gradients.scale, gradients.shift, gradients.bias};
  const int count = gradients.shift || gradients.bias ? kernels::NormBackward::kSums : gradients.scale ? 1 : 0;
  const Tensor partials = count ? context.temporary({parts, count, columns}, at::kFloat) : Tensor();

  launch(kernels::NormBackward{type_of(type), type_of(sum_type), rows, columns, pointer(d_output), pointer(source),
                               inverted, pointer<kernels::RowStatistics>(normed.statistics), values(norm.scale),
                               values(norm.shift), norm.centered, pointer(d_bypass), dropout, pointer(d_sum),
                               pointer(d_input), pointer<float>(partials), parts, count, fp8.matrix()},
         context.device);
  if (count) finish_sums(partials, {sums, size_t(count)}, context);
  const Tensor& d_residual = has_norm ? d_sum : d_bypass;
  return {d_residual, has_input || !wants_input ? d_input : d_residual, fp8};
}

}  // namespace

Normed dropout_add_norm(const Tensor& input, const Tensor& residual, const Norm& norm, const Dropout& dropout,
                        bool keep_sum, const Context& context) {
  return forward(input, residual, input.scalar_type(), norm, dropout, keep_sum, context);
}

Normed layer_norm(const Tensor& sum, const Norm& norm, at::ScalarType type, const Context& context) {
  Normed result = forward({}, sum, type, norm, {}, false, context);
  result.sum = sum;
  return result;
}

Tensor dropped(const Tensor& input, const Dropout& dropout, const Context& context) {
  return dropout.key ? dropout_add_norm(input, {}, {}, dropout, true, context).sum : input;
}

SumGradients dropout_add_norm_gradient(const Tensor& d_output, const Tensor& d_bypass, const Normed& normed,
                                       const Norm& norm, const Dropout& dropout, const NormGradients& gradients,
                                       const Context& context) {
  return backward(d_output, d_bypass, d_output.scalar_type(), normed, norm, dropout, gradients, context);
}

Operand dropout_add_gradient(const Tensor& d_sum, at::ScalarType type, const Dropout& dropout, const Gradient& d_bias,
                             Forms forms, const Context& context) {
  if (!dropout.key && !d_bias && d_sum.scalar_type() == type) return {d_sum};
  return backward({}, d_sum, type, {}, {}, dropout, {{}, {}, d_bias, true, forms}, context).operand();
}

}  // namespace engine::ops
