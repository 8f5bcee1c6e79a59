// Which path an attention takes.
#include "kernels/disentangled.h"
#include "kernels/hopper_attention.h"
#include "kernels/mma_attention.h"
#include "ops/attention.h"
#include "support/architecture.h"

namespace engine::ops {

AttentionChoice choose_attention(const AttentionKind& kind) {
  using Path = AttentionPath;
  if (kind.device.is_cpu()) return {Path::general, "general, which is the only one on the CPU"};
  if (kind.empty) return {Path::general, "general, since there are no tokens"};
  const int head_size = kind.shape.head_size;
  const bool half = kind.type != at::kFloat;
  if (head_size % 8 != 0) return {Path::general, "general, since the head size is not a multiple of 8"};
  const bool before_ampere = architecture_of(kind.device) < 80;
  if (before_ampere && kind.type == at::kBFloat16) return {Path::general, "general, since this GPU has no bf16"};
  if (before_ampere && kind.relative) return {Path::general, "general, since the disentangled kernel needs sm_80"};
  if (kind.relative) {
    if (half && head_size <= kernels::kDisentangledMostHeadSize && kind.bias <= AttentionKind::per_key &&
        kind.band.is_full()) {
      return {Path::disentangled, uses_hopper(kind.device) ? "disentangled, on Hopper's tensor cores"
                                                           : "disentangled, on the tensor cores"};
    }
    return {Path::general,
            "general, since the disentangled kernel takes half types and head sizes up to 64, with at most a mask for "
            "each key"};
  }
  if (half && head_size <= kernels::kHopperMostHeadSize && kind.bias <= AttentionKind::per_key &&
      uses_hopper(kind.device)) {
    return {Path::hopper, "Hopper, which takes half types and head sizes up to 128, with at most a mask for each key"};
  }
  if (half && head_size <= kernels::kMmaMostHeadSize && kind.bias <= AttentionKind::per_key) {
    return {Path::mma, "mma, which takes half types and head sizes up to 128, with at most a mask for each key"};
  }
  // Above 192, FlashAttention's backward with dropout needs more shared memory than some GPUs have.
  if (half && kind.bias == AttentionKind::none && head_size <= 192 && !before_ampere) {
    return {Path::flash, "library (FlashAttention-2), since our kernels need a head size up to 128"};
  }
  if (kind.band.has_window())
    return {Path::general, "general, since no library kernel has a window with fp32 or a mask"};
  if (kind.shape.group_size() > 1)
    return {Path::general, "general, since no library kernel groups heads with fp32 or a mask"};
  // With cu_seqlens, the efficient kernels' forward and backward draw different dropout masks.
  if (kind.packed) return {Path::general, "general, since no library kernel packs fp32 or a head size above 192"};
  return {Path::efficient, "library (memory-efficient), for fp32, a mask or bias, or a head size above 192"};
}

}  // namespace engine::ops
