#include "ops/norm.h"

#include <algorithm>

#include "kernels/norm.h"
#include "ops/column_sums.h"

namespace engine::ops {
namespace {

void check_operands(const Tensor& matrix, const Norm& norm) {
  const int64_t columns = matrix.size(1);
  TORCH_CHECK_TYPE(type_of(matrix) != Type::fp64, "the norm takes fp32, fp16 or bf16; got torch.float64");
  TORCH_CHECK_VALUE(columns > 0 && (matrix.is_cpu() || columns <= kernels::kNormMostGpuColumns),
                    "the norm takes at least one column, and on a GPU at most ", kernels::kNormMostGpuColumns, "; got ",
                    columns);
  TORCH_CHECK_VALUE(matrix.size(0) <= INT32_MAX, "the norm takes fewer than 2^31 rows; got ", matrix.size(0));
  if (!norm.scale.defined()) return;
  for (const Tensor& vector : {norm.scale, norm.shift}) {
    TORCH_CHECK_VALUE(vector.sizes() == at::IntArrayRef(columns) && vector.device() == matrix.device(),
                      "a norm's parameters must be [", columns, "] on ", matrix.device(), "; got ", vector.sizes(),
                      " on ", vector.device());
    TORCH_CHECK_TYPE(vector.scalar_type() == at::kFloat || vector.scalar_type() == matrix.scalar_type(),
                     "a norm's parameters must be torch.float32 or ", name_of(matrix.scalar_type()), "; got ",
                     name_of(vector.scalar_type()));
  }
}

// On a GPU each block sums one part, and eight warps fill a multiprocessor.
int64_t backward_parts(int64_t rows, [[maybe_unused]] int64_t columns, [[maybe_unused]] at::Device device) {
  int64_t most = 64;
#ifdef WITH_CUDA
  const int64_t block_warps = kernels::has_narrow_rows(columns) ? 8 : ceil_div(columns, kernels::kNormWarpColumns);
  if (device.is_cuda()) most = gpu_of(device).multiprocessors * std::max<int64_t>(1, 8 / block_warps);
#endif
  return std::clamp<int64_t>(ceil_div(rows, 8), 1, most);
}

}  // namespace

Normed dropout_add_norm(const Tensor& input, const Tensor& residual, const Norm& norm, const Dropout& dropout,
                        bool keep_sum, const Context& context) {
  check_operands(input, norm);
  Normed result;
  if (keep_sum) result.sum = context.take(input.sizes(), input.scalar_type());
  if (norm.scale.defined()) {
    result.output = context.take(input.sizes(), input.scalar_type());
    result.statistics = context.take({input.size(0), 2}, at::kFloat);
  }
  if (input.size(0) == 0) return result;
  launch(kernels::NormForward{type_of(input), input.size(0), input.size(1), pointer(input), pointer(residual), dropout,
                              values(norm.scale), values(norm.shift), float(norm.epsilon), pointer(result.sum),
                              pointer(result.output), pointer<kernels::RowStatistics>(result.statistics)},
         context.device);
  return result;
}

Normed layer_norm(const Tensor& input, const Norm& norm, const Context& context) {
  Normed result = dropout_add_norm(input, {}, norm, {}, false, context);
  result.sum = input;
  return result;
}

SumGradients dropout_add_norm_gradient(const Tensor& d_output, const Tensor& d_bypass, const Normed& normed,
                                       const Norm& norm, const Dropout& dropout, const NormGradients& gradients,
                                       const Context& context) {
  check_operands(d_output, norm);
  const int64_t rows = d_output.size(0), columns = d_output.size(1),
                parts = backward_parts(rows, columns, context.device);
  const bool has_norm = norm.scale.defined(), inverted = has_norm && !normed.sum.defined();
  const Tensor source = !has_norm ? Tensor() : inverted ? normed.output : normed.sum;
  const auto take = [&](bool wanted) {
    return wanted ? context.take({rows, columns}, d_output.scalar_type()) : Tensor();
  };
  const Tensor d_sum = take(has_norm || d_bypass.defined()), d_input = take(dropout.key);
  const Tensor partials = context.temporary({parts, kernels::NormBackward::kSums, columns}, at::kFloat);

  launch(kernels::NormBackward{type_of(d_output), rows, columns, pointer(d_output), pointer(source), inverted,
                               pointer<kernels::RowStatistics>(normed.statistics), values(norm.scale),
                               values(norm.shift), pointer(d_bypass), dropout, pointer(d_sum), pointer(d_input),
                               pointer<float>(partials), parts},
         context.device);
  finish_sums(partials, {gradients.scale, gradients.shift, gradients.bias}, context);
  const Tensor& d_residual = d_sum.defined() ? d_sum : d_output;
  return {d_residual, d_input.defined() ? d_input : d_residual};
}

}  // namespace engine::ops
