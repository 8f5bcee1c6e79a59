#include "autograd/attention.h"

#include <c10/core/DeviceGuard.h>

#include "support/dropout.h"
#include "torch_private.h"

namespace engine::ops {

Attention StandaloneAttention::checked(const Tensor& qkv) const {
  check_device(qkv.device());
  TORCH_CHECK_VALUE(qkv.dim() == 3 && heads > 0 && qkv.size(2) % (3 * heads) == 0 && type_of(qkv) != Type::fp64,
                    "qkv must be [batch, seq, 3 x ", heads, " x head_size], up to fp32; got ", qkv.sizes());
  TORCH_CHECK_VALUE(!cu_seqlens || (cu_seqlens->scalar_type() == at::kInt && cu_seqlens->device() == qkv.device()),
                    "cu_seqlens must be torch.int32 on ", qkv.device());
  TORCH_CHECK_VALUE(window.value_or(0) >= 0, "window must not be negative");
  TORCH_CHECK_VALUE(!rotary_theta || qkv.size(2) % (6 * heads) == 0, "rotary positions need an even head size");
  const kernels::AttentionShape shape{int(heads), int(heads), int(qkv.size(2) / 3 / heads)};
  const AttentionChoice choice =
      choose_attention({qkv.device(), qkv.scalar_type(), shape, qkv.numel() == 0, cu_seqlens.has_value(),
                        AttentionKind::none, Band::of(false, window)});
  TORCH_CHECK_VALUE(!in_library(choice.path), "this call would take another path: ", choice.description);
  const Batch batch{cu_seqlens ? cu_seqlens->numel() - 1 : qkv.size(0),
                    qkv.size(1),
                    cu_seqlens.value_or(Tensor()),
                    {},
                    Band::of(false, window)};
  return {shape, batch, dropout_at(DropoutSite::attention, dropout_rate, key, qkv.device()), choice.path, rotary_theta};
}

std::tuple<Tensor, Tensor> StandaloneAttention::forward(const Tensor& qkv) const {
  const Attention call = checked(qkv);
  const Opaque opaque;
  const c10::DeviceGuard on_device(qkv.device());
  const Attended attended = attention(dense(qkv).flatten(0, 1), call, {qkv.device()});
  return {attended.output, attended.log_sum_exp};
}

std::tuple<Tensor, Tensor> StandaloneAttention::backward(const Tensor& d_output, const Tensor& qkv,
                                                         const Tensor& output, const Tensor& log_sum_exp,
                                                         bool bias_wanted) const {
  const Attention call = checked(qkv);
  const Opaque opaque;
  const c10::DeviceGuard on_device(qkv.device());
  const Context context{qkv.device()};
  const Gradient d_bias{bias_wanted ? context.take({qkv.size(2)}, at::kFloat) : Tensor()};
  const AttentionGradients gradients = attention_gradient(dense(d_output), {dense(qkv).flatten(0, 1)},
                                                          {output, log_sum_exp, {}}, call, {false, d_bias}, context);
  return {gradients.d_qkv.view(qkv.sizes()), d_bias.into};
}

}  // namespace engine::ops
