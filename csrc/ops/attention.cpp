#include "ops/attention.h"

#include <cmath>
#include <tuple>

#include "kernels/hopper_attention.h"
#include "ops/attention_library.h"
#include "ops/column_sums.h"
#include "ops/rotary.h"

namespace engine::ops {
namespace {

kernels::AttentionProblem problem_of(const Tensor& qkv, const Attention& attention) {
  const Batch& batch = attention.batch;
  const auto stride = [&](int dim) {
    return batch.bias.defined() && batch.bias.size(dim) > 1 ? batch.bias.stride(dim) : 0;
  };
  return {attention.shape,
          type_of(qkv),
          pointer(qkv),
          batch.sequences_of(qkv),
          float(1 / std::sqrt(attention.shape.head_size)),
          {values(batch.bias), stride(0), stride(1), stride(2), stride(3)},
          batch.band,
          attention.dropout};
}

// Whether the attention's own kernel does that, under rotary positions.
bool turns_gradient_back(const Attention& attention) {
  return attention.path == AttentionPath::hopper && attention.rotary().suits_hopper();
}

AttentionGradients general_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                    const Attention& attention, bool bias_wanted, const Context& context,
                                    const kernels::Fp8Guess& rounded) {
  const Batch& batch = attention.batch;
  AttentionGradients result{context.take(qkv.sizes(), qkv.scalar_type()), {}};
  if (bias_wanted) {
    result.d_bias =
        context.temporary({batch.sequences, attention.shape.heads, batch.max_length, batch.max_length}, at::kFloat);
    result.d_bias.zero_();
  }
  if (qkv.size(0) == 0) return result;
  const Tensor row_dots = context.temporary(attended.log_sum_exp.sizes(), at::kFloat);
  launch(kernels::AttentionBackward{problem_of(qkv, attention), pointer(attended.output),
                                    pointer<float>(attended.log_sum_exp), pointer(d_output), pointer(result.d_qkv),
                                    rounded, pointer<float>(row_dots), pointer<float>(result.d_bias)},
         context.device);
  return result;
}

#ifdef WITH_SM90
template <class Kernel>
void launch_with_scratch(Kernel kernel, const Context& context) {
  const Tensor scratch = context.temporary({kernel.scratch_bytes()}, at::kByte);
  kernel.scratch = pointer(scratch);
  kernel.on_cuda(gpu_of(context.device));
}

// From here on, the long backward's two extra passes cost less than the short one's relays.
bool is_long(const kernels::AttentionProblem& problem) {
  return problem.band.is_full() && problem.sequences.max_length > (problem.head_size > 64 ? 256 : 1024);
}

// d_qkv, and parts of its column sums if they are wanted and the kernel has them.
std::pair<Tensor, Tensor> hopper_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                          const Attention& attention, bool sums_wanted, const Context& context,
                                          const kernels::Fp8Guess& rounded) {
  const Tensor d_qkv = context.take(qkv.sizes(), qkv.scalar_type());
  const kernels::HopperAttentionBackward call{
      {problem_of(qkv, attention), pointer(attended.output), pointer<float>(attended.log_sum_exp), pointer(d_output),
       pointer(d_qkv), rounded},
      turns_gradient_back(attention) ? attention.rotary() : kernels::Rotary{}};
  Tensor partials;
  if (is_long(call.args.problem)) {
    launch_with_scratch(kernels::HopperLongAttentionBackward{call}, context);
  } else {
    kernels::HopperShortAttentionBackward kernel{call};
    if (sums_wanted && !attention.rotary_theta)
      partials = context.temporary({kernel.bias_parts(), 1, qkv.size(1)}, at::kFloat);
    kernel.bias_partials = pointer<float>(partials);
    launch_with_scratch(kernel, context);
  }
  return {d_qkv, partials};
}
#endif

}  // namespace

AttentionChoice choose_attention(const AttentionKind& kind) {
  using Path = AttentionPath;
  if (kind.device.is_cpu()) return {Path::general, "general, which is the only one on the CPU"};
  if (kind.empty) return {Path::general, "general, since there are no tokens"};
  const int head_size = kind.shape.head_size;
  const bool half = kind.type != at::kFloat;
  if (head_size % 8 != 0) return {Path::general, "general, since the head size is not a multiple of 8"};
  if (half && head_size <= kernels::kHopperMostHeadSize && kind.bias <= AttentionKind::per_key &&
      uses_hopper(kind.device)) {
    return {Path::hopper, "Hopper, which takes half types and head sizes up to 128, with at most a mask for each key"};
  }
  // Above 192, FlashAttention's backward with dropout needs more shared memory than some GPUs have.
  if (half && kind.bias == AttentionKind::none && head_size <= 192) {
    return {Path::flash,
            "library (FlashAttention-2), since the Hopper kernel needs an sm_90 GPU and a head size up to 128"};
  }
  if (kind.windowed) return {Path::general, "general, since no library kernel has a window with fp32 or a mask"};
  // With cu_seqlens, the efficient kernels' forward and backward draw different dropout masks.
  if (kind.packed) return {Path::general, "general, since no library kernel packs fp32 or a head size above 192"};
  return {Path::efficient, "library (memory-efficient), for fp32, a mask or bias, or a head size above 192"};
}

Attended attention(const Tensor& qkv, const Attention& attention, const Context& context,
                   const kernels::Fp8Guess& rounded) {
  const int64_t tokens = qkv.size(0);
  if (in_library(attention.path)) return library_attention(qkv, attention);
  Attended result{context.take({tokens, attention.shape.q_width()}, qkv.scalar_type()),
                  context.take({attention.shape.heads, tokens}, at::kFloat),
                  {}};
  const kernels::AttentionForward args{problem_of(qkv, attention), pointer(result.output),
                                       pointer<float>(result.log_sum_exp), rounded};
#ifdef WITH_SM90
  if (attention.path == AttentionPath::hopper)
    return launch_with_scratch(kernels::HopperAttentionForward{args}, context), result;
#endif
  if (tokens) launch(args, context.device);
  return result;
}

AttentionGradients attention_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                      const Attention& attention, bool bias_wanted, const Gradient& d_qkv_bias,
                                      const Context& context, const kernels::Fp8Guess& rounded) {
  // The kernel that writes the gradient last rounds it.
  const bool is_turned_afterwards = attention.rotary_theta && !turns_gradient_back(attention);
  const kernels::Fp8Guess rounded_at_once = is_turned_afterwards ? kernels::Fp8Guess{} : rounded;
  AttentionGradients result;
  Tensor partials;
  if (in_library(attention.path)) {
    result = library_attention_gradient(d_output, qkv, attended, attention, bias_wanted, context);
#ifdef WITH_SM90
  } else if (attention.path == AttentionPath::hopper) {
    std::tie(result.d_qkv, partials) =
        hopper_gradient(d_output, qkv, attended, attention, bool(d_qkv_bias), context, rounded_at_once);
#endif
  } else {
    result = general_gradient(d_output, qkv, attended, attention, bias_wanted, context, rounded_at_once);
  }
  if (is_turned_afterwards) rotate_gradient(result.d_qkv, attention, rounded);
  partials.defined() ? finish_sums(partials, d_qkv_bias, context) : column_sums(result.d_qkv, d_qkv_bias, context);
  const Tensor& bias = attention.batch.bias;
  if (bias_wanted)
    result.d_bias = result.d_bias.to(at::kFloat).sum_to_size(bias.sizes()).to(bias.scalar_type()).contiguous();
  return result;
}

}  // namespace engine::ops
