// Hopper's GEMMs, for the half types. Every row of every matrix starts on 16 bytes, so `columns` and `depth` are
// multiples of 8, and of 16 in FP8. They exist under WITH_SM90 only.
#pragma once

#include "kernels/activation.h"
#include "kernels/fp8.h"
#include "kernels/qk_norm.h"
#include "kernels/rotary.h"

namespace engine::kernels {

// With these, `a` is e4m3 forward and e5m2 backward, and the weight is e4m3 and [columns, depth] both ways.
// Only a PlainGemm and a GemmActivateBackward then take kTallTile.
struct Fp8Factors {
  const Fp8Row* rows = nullptr;  // of `a`
  const Fp8Range* weight = nullptr;
  Transpose aside;  // work for the warps that have none, which has nothing to do with the product
};

struct HopperGemm {
  static constexpr int kTileColumns = 128, kLowTile = 64, kShortTile = 128, kTallTile = 192;

  Type type;
  int rows, columns, depth;
  int tile_rows;       // kShortTile or kTallTile; for a PlainGemm in a half type, also kLowTile
  const void* a;       // [rows, depth]
  const void* weight;  // [columns, depth] forward, [depth, columns] backward
  Fp8Factors fp8;

  bool is_fp8() const { return fp8.rows; }
  int words() const { return is_fp8() ? depth / 2 : depth; }  // of 16 bits, as the copy engine sees a row
};

// output = a weight^T + bias forward, and a weight + addend backward.
struct PlainGemm : HopperGemm {
  bool forward;
  const void* bias;    // optional, forward only
  const void* addend;  // optional, backward and below kTallTile only: contiguous, like the output
  Matrix output;

  void on_cuda(const Gpu& gpu) const;
};

// output = a weight^T + residual. Both of those are contiguous, and the tile is kShortTile.
struct GemmResidual : HopperGemm {
  const float* residual;
  float* output;

  void on_cuda(const Gpu& gpu) const;
};

// d_weight = d_output^T x, for several linear ops on the same tokens. No two share a destination.
struct WeightGradientGemms {
  static constexpr int kMost = 4;

  struct Product {
    const void *d_output, *x;  // [tokens, out] and [tokens, in]
    int out, in;
    Destination d_weight;  // of `type`, or fp32
  };

  Type type;
  int tokens, count;
  Product products[kMost];

  void on_cuda(const Gpu& gpu) const;
};

// output = curve(a weight^T + bias), for an activation that is not gated.
struct GemmActivate : HopperGemm {
  Activation activation;
  const void* bias;  // optional
  Matrix output;
  Matrix kept;  // optional: takes the pre-activation, or the curve's slope there
  bool keep_slope;
  const Fp8Row* output_rows;  // in FP8, where the output is e4m3

  void on_cuda(const Gpu& gpu) const;
};

// output = curve(gate) * up. `columns` are the output's: the weight and the bias hold the gate's, and then as many
// again.
struct GemmGate : HopperGemm {
  Activation activation;
  const void* bias;  // optional
  Matrix output;
  Matrix gate, up;      // optional
  Fp8Estimate rounded;  // in FP8: the output in e4m3

  void on_cuda(const Gpu& gpu) const;
};

// QKV = a weight^T + bias, with Q and K rotated. V starts on a tile, and `rotary` is one that suits_hopper().
struct GemmRotate : HopperGemm {
  const void* bias;  // optional
  Matrix output;
  Sequences sequences;
  Rotary rotary;
  AttentionShape shape;
  QkNorm norm;      // optional, before the rotation; for heads of 64 or 128
  Matrix unnormed;  // optional: Q and K before the norm

  void on_cuda(const Gpu& gpu) const;
};

// ActivateBackward, with `a weight` as the gradient of the activation's output. Only a kept slope leaves
// registers enough for kTallTile.
struct GemmActivateBackward : HopperGemm {
  Activation activation;
  bool input_is_slope;
  Matrix input, up;
  Matrix d_input, d_up, output;
  float* partials;  // a row for each `tile_rows` of the rows
  // In FP8, which needs a slope or a gate, the gradients are e5m2 and the output is e4m3.
  const Fp8Row *gradient_rows, *output_rows;

  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels
