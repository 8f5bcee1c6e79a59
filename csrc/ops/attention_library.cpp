#include "ops/attention_library.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>

namespace engine::ops {
namespace {

// The operands as torch's kernels take them: [sequences, length, heads, head_size], or packed [tokens, heads,
// head_size].
struct Operands {
  const Attention& attention;
  const Batch& batch;
  Tensor q, k, v;
  double dropout_rate;

  Operands(const Tensor& qkv, const Attention& attention)
      : attention(attention),
        batch(attention.batch),
        dropout_rate(std::ldexp(attention.dropout.threshold, -kDropoutBits)) {
    TORCH_CHECK_VALUE(batch.sequences <= 65535, "torch's attention kernels take at most 65535 sequences a call; got ",
                      batch.sequences, ". Split the batch");
    const kernels::AttentionShape& shape = attention.shape;
    const auto parts = qkv.split_with_sizes({shape.q_width(), shape.kv_width(), shape.kv_width()}, 1);
    q = by_head(parts[0]), k = by_head(parts[1]), v = by_head(parts[2]);
  }

  bool packed() const { return batch.cu_seqlens.defined(); }

  bool causal() const { return batch.band.is_causal(); }
  std::optional<int64_t> reach(int keys) const {
    return batch.band.has_window() ? std::optional<int64_t>(keys) : std::nullopt;
  }

  Tensor by_head(const Tensor& matrix) const {
    const Tensor split = matrix.unflatten(1, {-1, attention.shape.head_size});
    return packed() ? split : split.unflatten(0, {batch.sequences, batch.max_length});
  }

  // Of the operands' type, with rows that start on 16 elements.
  std::optional<Tensor> bias() const {
    if (!batch.bias.defined()) return std::nullopt;
    const int64_t length = batch.max_length;
    const Tensor& given = batch.bias;
    Tensor padded = at::zeros({given.size(0), given.size(1), given.size(2), round_up(length, 16)}, q.options());
    padded = padded.narrow(3, 0, length).copy_(given);
    return padded.masked_fill_(padded.lt(-1e30), -INFINITY)
        .expand({batch.sequences, attention.shape.heads, length, length});
  }

  // torch keeps a dense batch's log-sum-exp as [sequences, heads, length], padded to 32 by the efficient kernels.
  Tensor to_ours(const Tensor& log_sum_exp) const {
    if (packed()) return log_sum_exp;
    return log_sum_exp.narrow(2, 0, batch.max_length).transpose(0, 1).contiguous().flatten(1);
  }
  Tensor from_ours(const Tensor& log_sum_exp) const {
    if (packed()) return log_sum_exp;
    const Tensor split = log_sum_exp.unflatten(1, {batch.sequences, batch.max_length}).transpose(0, 1);
    const int64_t padding = attention.path == AttentionPath::efficient ? -batch.max_length & 31 : 0;
    return (padding ? at::constant_pad_nd(split, {0, padding}, INFINITY) : split).contiguous();
  }
};

}  // namespace

Attended library_attention(const Tensor& qkv, const Attention& attention) {
  const Operands in(qkv, attention);
  const Batch& batch = attention.batch;
  const auto attended = [&](const Tensor& output, const Tensor& log_sum_exp, const Tensor& seed) {
    return Attended{output.reshape({qkv.size(0), -1}), in.to_ours(log_sum_exp), seed};
  };
  if (attention.path == AttentionPath::flash) {
    const auto offsets = in.packed() ? std::optional(batch.cu_seqlens) : std::nullopt;
    const auto [output, log_sum_exp, seed, unused, no_mask] = at::_flash_attention_forward(
        in.q, in.k, in.v, offsets, offsets, batch.max_length, batch.max_length, in.dropout_rate, in.causal(), false, {},
        in.reach(batch.band.left), in.reach(batch.band.right));
    return attended(output, log_sum_exp, seed.view(at::kLong));
  }
  const auto [output, log_sum_exp, seed, offset, queries, keys] =
      at::_efficient_attention_forward(in.q, in.k, in.v, in.bias(), {}, {}, {}, {}, in.dropout_rate, in.causal(), true);
  return attended(output, log_sum_exp, in.dropout_rate > 0 ? at::stack({seed, offset}) : at::zeros({2}, at::kLong));
}

AttentionGradients library_attention_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                              const Attention& attention, bool bias_wanted, const Context& context) {
  const Operands in(qkv, attention);
  const Batch& batch = attention.batch;
  const Tensor d_out = in.by_head(d_output), output = in.by_head(attended.output), &seed = attended.library_seed;
  const Tensor log_sum_exp = in.from_ours(attended.log_sum_exp);
  Tensor d_q, d_k, d_v, d_bias;
  if (attention.path == AttentionPath::flash) {
    std::tie(d_q, d_k, d_v) = at::_flash_attention_backward(
        d_out, in.q, in.k, in.v, output, log_sum_exp, batch.cu_seqlens, batch.cu_seqlens, batch.max_length,
        batch.max_length, in.dropout_rate, in.causal(), seed.view(at::kUInt64), seed.view(at::kUInt64), {},
        in.reach(batch.band.left), in.reach(batch.band.right));
  } else {
    std::tie(d_q, d_k, d_v, d_bias) = at::_efficient_attention_backward(
        d_out, in.q, in.k, in.v, in.bias(), output, {}, {}, batch.max_length, batch.max_length, log_sum_exp,
        in.dropout_rate, seed[0], seed[1], in.causal(), bias_wanted);
    if (bias_wanted && in.causal()) d_bias = d_bias.tril();  // torch leaves the tiles that it skips unwritten
  }
  Tensor d_qkv = context.take(qkv.sizes(), qkv.scalar_type());
  const auto flat = [&](const Tensor& part) { return part.reshape({qkv.size(0), -1}); };
  at::cat_out(d_qkv, {flat(d_q), flat(d_k), flat(d_v)}, 1);
  return {d_qkv, d_bias};
}

}  // namespace engine::ops
