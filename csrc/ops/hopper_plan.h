// A product that the Hopper GEMM can take, and how it fills the GPU.
#pragma once

#include <cmath>

#include "kernels/hopper_gemm.h"
#include "ops/activation.h"
#include "ops/attention.h"

namespace engine::ops::hopper {

using kernels::HopperGemm;

// Up to this depth, writing the output is a large part of a GEMM, and ours hides that better than cuBLASLt's.
constexpr int kShallow = 1024;

struct Plan {
  Plan(Type type, const Tensor& a, const Tensor& weight, int64_t columns)
      : gemm{type, int(a.size(0)), int(columns), int(a.size(1)), HopperGemm::kShortTile, pointer(a), pointer(weight)} {
#ifdef WITH_SM90
    gpu = gpu_of(a.device());
#endif
  }

  double waves(int tile_rows) const {
    const int64_t pairs = ceil_div(gemm.rows, tile_rows) * ceil_div(gemm.columns, 2 * HopperGemm::kTileColumns);
    return double(pairs) / (gpu.multiprocessors / 2);
  }

  // cuBLASLt can spread a deep product of few tiles over the whole GPU.
  bool leaves_gpu_idle() const { return gemm.depth > kShallow && waves(HopperGemm::kShortTile) < 0.7; }

  // A tall tile is a tenth faster for its size, but its last wave and its last epilogue last longer.
  void choose_tile() {
    const auto time = [&](int tile_rows) { return (std::ceil(waves(tile_rows)) + 0.3) * tile_rows; };
    if (time(HopperGemm::kTallTile) < 1.1 * time(HopperGemm::kShortTile)) gemm.tile_rows = HopperGemm::kTallTile;
  }

  template <class Kernel>
  bool run([[maybe_unused]] const Kernel& kernel) const {
#ifdef WITH_SM90
    kernel.on_cuda(gpu);
#endif
    return true;
  }

  HopperGemm gemm;
  Gpu gpu{};
};

inline bool can_rotate(const Attention& attention) {
  const kernels::AttentionShape& shape = attention.shape;
  return attention.rotary_theta && attention.rotary().suits_hopper() &&
         shape.qk_width() % HopperGemm::kTileColumns == 0 && (!attention.qk_scales.defined() || shape.head_size >= 64);
}

inline kernels::GemmRotate rotating(const HopperGemm& gemm, const Tensor& bias, const Qkv& qkv,
                                    const Attention& attention) {
  return {gemm,
          pointer(bias),
          matrix(qkv.values),
          attention.batch.sequences_of(qkv.values),
          attention.rotary(),
          attention.shape,
          attention.qk_norm(),
          matrix(qkv.unnormed)};
}

}  // namespace engine::ops::hopper
