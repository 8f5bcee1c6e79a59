#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "cpu/product.h"
#include "support/gemm.h"

namespace engine::ops {
namespace {

// Without bf16 instructions torch's bf16 GEMM takes 60 times as long as its fp32 one. Its fp16 GEMM is no better.
bool has_fast_gemm(at::ScalarType type) {
#if defined(__x86_64__) && defined(__linux__)
  if (type == at::kBFloat16) return __builtin_cpu_supports("avx512bf16");
#endif
  return type == at::kFloat || type == at::kDouble;
}

cpu::Factor factor_of(const Tensor& matrix) {
  return {pointer<float>(matrix), matrix.size(0), matrix.size(1), matrix.stride(0), matrix.stride(1)};
}

}  // namespace

void Gemm::on_cpu() const {
  const at::ScalarType type = has_fast_gemm(output.scalar_type()) ? output.scalar_type() : at::kFloat;
  const Tensor left = form == Form::weight_gradient ? a.to(type).t() : a.to(type);
  const Tensor right = form == Form::forward ? b.to(type).t() : b.to(type);
  Tensor result = type == output.scalar_type() ? output : output.new_empty(output.sizes(), type);
  const Tensor rest = bias.defined() ? bias.to(type) : addend.defined() ? addend.to(type) : Tensor();
  // For a single token, packing the weight takes longer than torch's whole product.
  if (cpu::prefers_own_product() && type == at::kFloat && a.size(0) > 1) {
    cpu::own_product({factor_of(left), factor_of(right), pointer<float>(result), result.size(1), 1,
                      pointer<float>(rest), bias.defined() ? 0 : result.size(1)});
  } else {
    rest.defined() ? at::addmm_out(result, rest, left, right) : at::mm_out(result, left, right);
  }
  if (!result.is_same(output)) output.copy_(result);
}

}  // namespace engine::ops
