// The linear op, alone and fused with an activation. Matrices are contiguous, and all operands have one type.
#pragma once

#include "ops/activation.h"

namespace engine::ops {

struct Linear {
  Tensor weight;  // [out, in]
  Tensor bias;    // [out], or undefined
};

// x W^T + b, for x of [rows, in].
Tensor linear(const Tensor& x, const Linear& weights, const Context& context);

// x W^T, plus `addend` where that is defined. The result has the addend's type, which may be fp32 beside a half type.
Tensor linear_add(const Tensor& x, const Tensor& weight, const Tensor& addend, const Context& context);

// d_output W, plus `addend` likewise: the gradient that a residual connection brings.
Tensor linear_input_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& addend,
                             const Context& context);

// d_output^T x.
void linear_weight_gradient(const Tensor& d_output, const Tensor& x, const Gradient& d_weight, const Context& context);

// What a forward through an activation keeps for backward, besides its output.
enum class Keep {
  nothing,
  pre_activation,  // from which backward can recompute the output too
  fastest,         // whatever makes forward and backward fastest together, of the pre-activation's shape and type
};

struct Activated {
  Tensor output;  // [rows, out], or [rows, out / 2] for a gated activation
  Tensor kept;    // [rows, out]; undefined under Keep::nothing
};

// activation(x W^T + b). The two results may come from different memory.
Activated linear_activation(const Tensor& x, const Linear& weights, Activation activation, Keep keep,
                            const Context& for_output, const Context& for_kept);

struct ActivationGradient {
  Tensor d_pre_activation;  // of the shape of `kept`
  Tensor recomputed;        // the activation's output, where it was asked for
};

// Backward from the output of the linear op that follows an activation, through its `weight` and the activation.
// `d_bias` takes the column sums of the result. `recompute` needs Keep::pre_activation.
ActivationGradient linear_activation_gradient(const Tensor& d_output, const Tensor& weight, const Tensor& kept,
                                              Activation activation, Keep keep, bool recompute, const Gradient& d_bias,
                                              const Context& context);

// The same for operands that lie anywhere, and results that the caller has made: `activate_backward` of
// d_output W.
void linear_activation_gradient(const Tensor& d_output, const Tensor& weight, Activation activation,
                                const Operands& operands, bool input_is_slope, const ActivationResults& results,
                                const Context& context);

// Which kernels `linear_activation` takes for such a weight, and why, in a few words.
std::string explain_linear_activation(at::Device device, at::ScalarType type, int64_t in, int64_t out,
                                      Activation activation);

}  // namespace engine::ops
