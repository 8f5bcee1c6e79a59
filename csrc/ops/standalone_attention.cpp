#include "ops/standalone_attention.h"

#include <c10/core/DeviceGuard.h>

#include "ops/dropout.h"

namespace engine::ops {
namespace {

Attention attention_of(const Tensor& qkv, int64_t heads, double dropout_rate, const Tensor& key) {
  check_device(qkv.device());
  TORCH_CHECK_VALUE(qkv.dim() == 3 && heads > 0 && qkv.size(2) % (3 * heads) == 0 && type_of(qkv) != Type::fp64,
                    "qkv must be [batch, seq, 3 x ", heads, " x head_size], up to fp32; got ", qkv.sizes());
  const AttentionChoice choice = choose_attention(
      {qkv.device(), qkv.scalar_type(), qkv.size(2) / 3 / heads, qkv.numel() == 0, false, AttentionKind::none});
  TORCH_CHECK_VALUE(!in_library(choice.path), "this call would take another path: ", choice.description);
  return {heads,
          {qkv.size(0), qkv.size(1)},
          dropout_at(DropoutSite::attention, dropout_rate, key, qkv.device()),
          choice.path};
}

}  // namespace

std::tuple<Tensor, Tensor> standalone_attention(const Tensor& qkv, int64_t heads, double dropout_rate,
                                                const Tensor& key) {
  const Attention call = attention_of(qkv, heads, dropout_rate, key);
  const c10::DeviceGuard on_device(qkv.device());
  const Attended attended = attention(dense(qkv).flatten(0, 1), call, {qkv.device()});
  return {attended.output, attended.log_sum_exp};
}

std::tuple<Tensor, Tensor> standalone_attention_gradient(const Tensor& d_output, const Tensor& qkv,
                                                         const Tensor& output, const Tensor& log_sum_exp, int64_t heads,
                                                         double dropout_rate, const Tensor& key) {
  const Attention call = attention_of(qkv, heads, dropout_rate, key);
  const c10::DeviceGuard on_device(qkv.device());
  const Context context{qkv.device()};
  const Gradient d_bias{context.take({qkv.size(2)}, at::kFloat)};
  const AttentionGradients gradients = attention_gradient(dense(d_output), dense(qkv).flatten(0, 1),
                                                          {output, log_sum_exp, {}}, call, false, d_bias, context);
  return {gradients.d_qkv.view(qkv.sizes()), d_bias.into};
}

}  // namespace engine::ops
