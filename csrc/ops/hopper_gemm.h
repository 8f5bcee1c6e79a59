// The Hopper GEMM, and when to take it. Each call returns false, having done nothing, where that GEMM cannot run or
// cuBLASLt is faster.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"
#include "support/gemm.h"

namespace engine::ops::hopper {

// Why it cannot take a product of these sizes, or null where it can.
const char* obstacle(at::Device device, at::ScalarType type, int64_t depth, int64_t columns);

bool multiply(const Gemm& gemm);

struct WeightProduct {
  Tensor d_output, x;
  Gradient d_weight;
};

// Up to here a batch waits for the host. On the GPU, one launch for all is level with four of cuBLASLt's.
constexpr int kMostGroupedTokens = 4096;

// Whether a batch like `x` is small enough for `weight_gradients`.
bool groups_gradients(const Tensor& x);

// Products on the same tokens, up to four in a launch, on at most `share` of the multiprocessors. One that this GEMM
// cannot take goes to cuBLASLt, so no result depends on how they are grouped.
void weight_gradients(at::ArrayRef<WeightProduct> products, double share, const Context& context);

bool linear_rotation(const Tensor& x, const Linear& weights, const Qkv& qkv, const Attention& attention);

// `kept` may be undefined.
bool linear_activation(const Tensor& x, const Linear& weights, Activation activation, const Activated& results,
                       bool keep_slope);

bool linear_activation_gradient(const Tensor& d_output, const Tensor& weight, Activation activation,
                                const Operands& operands, bool input_is_slope, const ActivationResults& results,
                                const Context& context);

}  // namespace engine::ops::hopper
