#include "ops/attention.h"

#include <cmath>
#include <tuple>

#include "kernels/disentangled.h"
#include "kernels/hopper_attention.h"
#include "kernels/mma_attention.h"
#include "ops/attention_library.h"
#include "ops/column_sums.h"
#include "ops/position_table.h"
#include "ops/qkv.h"

namespace engine::ops {
namespace {

kernels::AttentionProblem problem_of(const Tensor& qkv, const Attention& attention, const PositionTable& table) {
  const Batch& batch = attention.batch;
  const auto stride = [&](int dim) {
    return batch.bias.defined() && batch.bias.size(dim) > 1 ? batch.bias.stride(dim) : 0;
  };
  return {attention.shape,
          type_of(qkv),
          pointer(qkv),
          batch.sequences_of(qkv),
          float(1 / std::sqrt(attention.shape.head_size * (attention.position_table.defined() ? 3 : 1))),
          {values(batch.bias), stride(0), stride(1), stride(2), stride(3)},
          batch.band,
          attention.dropout,
          table.positions()};
}

// Whether the attention's own kernel does that, under rotary positions.
bool turns_gradient_back(const Attention& attention) {
  if (attention.path == AttentionPath::mma) return kernels::MmaAttentionBackward::can_turn_back(attention.rotary());
  return attention.path == AttentionPath::hopper && attention.rotary().suits_hopper();
}

#ifdef WITH_CUDA
// The Hopper path takes the mma kernels too where sequences are so short that its own would mostly wait. They keep the
// same tensors and draw the same dropout, but write no FP8.
bool takes_mma(const Attention& attention, int64_t tokens, const kernels::Fp8Estimate& rounded) {
  if (attention.path != AttentionPath::hopper) return attention.path == AttentionPath::mma;
  constexpr int kShort = 64, kFewTokens = 2048;
  const Batch& batch = attention.batch;
  const bool short_ones = batch.max_length <= kShort || (tokens <= kFewTokens && tokens <= kShort * batch.sequences);
  return short_ones && attention.shape.head_size >= 32 && !rounded.bytes;
}
#endif

[[maybe_unused]] kernels::Rotary rotary_to_turn_back(const Attention& attention) {
  return turns_gradient_back(attention) ? attention.rotary() : kernels::Rotary{};
}

#ifdef WITH_CUDA
template <class Kernel>
void launch_disentangled(const Kernel& kernel, at::Device device) {
#ifdef WITH_SM90
  if (uses_hopper(device)) return kernel.on_hopper(gpu_of(device));
#endif
  kernel.on_cuda(gpu_of(device));
}
#endif

void launch_own(const kernels::AttentionForward& args, [[maybe_unused]] AttentionPath path, const Context& context) {
#ifdef WITH_CUDA
  if (path == AttentionPath::disentangled)
    return launch_disentangled(kernels::DisentangledForward{args}, context.device);
#endif
  launch(args, context.device);
}

void launch_own(const kernels::AttentionBackward& args, [[maybe_unused]] AttentionPath path, const Context& context) {
#ifdef WITH_CUDA
  if (path == AttentionPath::disentangled) {
    kernels::DisentangledBackward kernel{args};
    const Tensor scratch = context.temporary({kernel.scratch_bytes(gpu_of(context.device))}, at::kByte);
    return kernel.scratch = pointer(scratch), launch_disentangled(kernel, context.device);
  }
#endif
  launch(args, context.device);
}

#ifdef WITH_SM90
template <class Kernel>
void launch_with_scratch(Kernel kernel, const Context& context) {
  const Tensor scratch = context.temporary({kernel.scratch_bytes()}, at::kByte);
  kernel.scratch = pointer(scratch);
  kernel.on_cuda(gpu_of(context.device));
}

// From here on, the long backward's two extra passes cost less than the short one's relays.
bool is_long(const Attention& attention) {
  return attention.batch.band.is_full() && attention.batch.max_length > (attention.shape.head_size > 64 ? 256 : 1024);
}

// The norm comes before the rotation, so a kernel that goes back through the one must have undone the other.
bool takes_grouped(const Attention& attention, int64_t tokens) {
  return attention.path == AttentionPath::hopper && tokens && !takes_mma(attention, tokens, {}) &&
         attention.finishes_gradient() && attention.shape.head_size > 64 && !attention.dropout.key &&
         (!attention.rotary_theta || turns_gradient_back(attention)) && !is_long(attention);
}

Tensor grouped_gradient(const Tensor& d_output, const Qkv& qkv, const Attended& attended, const Attention& attention,
                        const AttentionWanted& wanted, const Context& context, const kernels::Fp8Estimate& rounded) {
  const Tensor d_qkv = context.take(qkv.values.sizes(), qkv.values.scalar_type());
  const kernels::AttentionBackward args{problem_of(qkv.values, attention, PositionTable(attention, context)),
                                        pointer(attended.output),
                                        pointer<float>(attended.log_sum_exp),
                                        pointer(d_output),
                                        pointer(d_qkv),
                                        rounded};
  kernels::HopperGroupedAttentionBackward kernel{
      {args, attention.rotary()}, pointer(qkv.unnormed), attention.qk_norm()};
  const Tensor partials =
      wanted.qk_scales ? context.temporary({kernel.parts(), 2 * attention.shape.head_size}, at::kFloat) : Tensor();
  kernel.scale_partials = pointer<float>(partials);
  launch_with_scratch(kernel, context);
  column_sums(partials, wanted.qk_scales, context);  // too many parts for the few blocks of `finish_sums`
  column_sums(d_qkv, wanted.qkv_bias, context);
  return d_qkv;
}

// Gives parts of d_qkv's column sums, if they are wanted and the kernel has them.
Tensor hopper_gradient(const kernels::AttentionBackward& args, const Attention& attention, bool sums_wanted,
                       const Context& context) {
  const kernels::HopperAttentionBackward call{args, rotary_to_turn_back(attention)};
  if (is_long(attention)) return launch_with_scratch(kernels::HopperLongAttentionBackward{call}, context), Tensor();
  kernels::HopperShortAttentionBackward kernel{call};
  const bool sums = sums_wanted && !attention.rotary_theta && !attention.finishes_gradient();
  const Tensor partials =
      sums ? context.temporary({kernel.bias_parts(), 1, attention.shape.qkv_width()}, at::kFloat) : Tensor();
  kernel.bias_partials = pointer<float>(partials);
  launch_with_scratch(kernel, context);
  return partials;
}
#endif

struct OwnGradients : AttentionGradients {
  Tensor column_partials;  // may be undefined
};

// By our own kernels, whose d_qkv has a share of dK and dV for each head of Q.
OwnGradients own_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                          const Attention& attention, const AttentionWanted& wanted, const Context& context,
                          const kernels::Fp8Estimate& rounded) {
  const Batch& batch = attention.batch;
  const int64_t shape[] = {qkv.size(0), 3 * attention.shape.q_width()};
  OwnGradients result;
  result.d_qkv =
      shape[1] == qkv.size(1) ? context.take(shape, qkv.scalar_type()) : context.temporary(shape, qkv.scalar_type());
  if (wanted.score_bias) {
    result.d_bias =
        context.temporary({batch.sequences, attention.shape.heads, batch.max_length, batch.max_length}, at::kFloat);
    result.d_bias.zero_();
  }
  if (qkv.size(0) == 0) {
    if (wanted.position_table && !wanted.position_table.accumulate) wanted.position_table.into.zero_();
    return result;
  }
  PositionTable table(attention, context);
  kernels::AttentionBackward args{problem_of(qkv, attention, table),
                                  pointer(attended.output),
                                  pointer<float>(attended.log_sum_exp),
                                  pointer(d_output),
                                  pointer(result.d_qkv),
                                  rounded};
#ifdef WITH_SM90
  if (attention.path == AttentionPath::hopper && !takes_mma(attention, qkv.size(0), rounded)) {
    return result.column_partials = hopper_gradient(args, attention, bool(wanted.qkv_bias), context), result;
  }
#endif
  const Tensor row_dots = context.temporary(attended.log_sum_exp.sizes(), at::kFloat);
  args.row_dots = pointer<float>(row_dots), args.d_scores = pointer<float>(result.d_bias);
#ifdef WITH_CUDA
  if (takes_mma(attention, qkv.size(0), rounded)) {
    return kernels::MmaAttentionBackward{args, rotary_to_turn_back(attention)}.on_cuda(gpu_of(context.device)), result;
  }
#endif
  args.relative_parts = attention.path == AttentionPath::general ? std::min(args.problem.sequences.count, 4) : 1;
  if (wanted.position_table) args.d_relative = table.partials(args.relative_parts);
  launch_own(args, attention.path, context);
  if (wanted.position_table) table.fold(wanted.position_table);
  return result;
}

}  // namespace

Attended attention(const Tensor& qkv, const Attention& attention, const Context& context,
                   const kernels::Fp8Estimate& rounded) {
  const int64_t tokens = qkv.size(0);
  if (in_library(attention.path)) return library_attention(qkv, attention);
  Attended result{context.take({tokens, attention.shape.q_width()}, qkv.scalar_type()),
                  context.take({attention.shape.heads, tokens}, at::kFloat),
                  {}};
  if (!tokens) return result;
  const PositionTable table(attention, context);
  const kernels::AttentionForward args{problem_of(qkv, attention, table), pointer(result.output),
                                       pointer<float>(result.log_sum_exp), rounded};
#ifdef WITH_CUDA
  if (takes_mma(attention, qkv.size(0), rounded))
    return kernels::MmaAttentionForward{args}.on_cuda(gpu_of(context.device)), result;
#endif
#ifdef WITH_SM90
  if (attention.path == AttentionPath::hopper)
    return launch_with_scratch(kernels::HopperAttentionForward{args}, context), result;
#endif
  launch_own(args, attention.path, context);
  return result;
}

AttentionGradients attention_gradient(const Tensor& d_output, const Qkv& qkv, const Attended& attended,
                                      const Attention& attention, const AttentionWanted& wanted, const Context& context,
                                      const kernels::Fp8Estimate& rounded) {
#ifdef WITH_SM90
  if (takes_grouped(attention, qkv.values.size(0)))
    return {grouped_gradient(d_output, qkv, attended, attention, wanted, context, rounded), {}};
#endif
  // The kernel that writes the gradient last rounds it.
  const bool turns = attention.rotary_theta && !turns_gradient_back(attention),
             finishes = attention.finishes_gradient();
  const kernels::Fp8Estimate none;
  OwnGradients result = in_library(attention.path)
                            ? OwnGradients{library_attention_gradient(d_output, qkv.values, attended, attention,
                                                                      wanted.score_bias, context)}
                            : own_gradient(d_output, qkv.values, attended, attention, wanted, context,
                                           turns || finishes ? none : rounded);
  if (turns) rotate_gradient(result.d_qkv, attention, finishes ? none : rounded);
  if (finishes) result.d_qkv = finish_gradient(result.d_qkv, qkv, attention, wanted.qk_scales, context, rounded);
  const Tensor& partials = result.column_partials;
  partials.defined() ? finish_sums(partials, wanted.qkv_bias, context)
                     : column_sums(result.d_qkv, wanted.qkv_bias, context);
  const Tensor& bias = attention.batch.bias;
  if (wanted.score_bias)
    result.d_bias = result.d_bias.to(at::kFloat).sum_to_size(bias.sizes()).to(bias.scalar_type()).contiguous();
  return result;
}

}  // namespace engine::ops
