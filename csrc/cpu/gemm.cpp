#include "ops/gemm.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

namespace engine::ops {
namespace {

// Without bf16 instructions torch's bf16 GEMM takes 60 times as long as its fp32 one. Its fp16 GEMM is no better.
bool has_fast_gemm(at::ScalarType type) {
#if defined(__x86_64__) && defined(__linux__)
  if (type == at::kBFloat16) return __builtin_cpu_supports("avx512bf16");
#endif
  return type == at::kFloat || type == at::kDouble;
}

}  // namespace

void Gemm::on_cpu() const {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType type = has_fast_gemm(output.scalar_type()) ? output.scalar_type() : at::kFloat;
  const Tensor left = form == Form::weight_gradient ? a.to(type).t() : a.to(type);
  const Tensor right = form == Form::forward ? b.to(type).t() : b.to(type);
  Tensor result = type == output.scalar_type() ? output : output.new_empty(output.sizes(), type);
  const Tensor& rest = bias.defined() ? bias : addend;
  rest.defined() ? at::addmm_out(result, rest.to(type), left, right) : at::mm_out(result, left, right);
  if (!result.is_same(output)) output.copy_(result);
}

}  // namespace engine::ops
