// The linear op's products in FP8. On Hopper each is one GEMM, which does the waiting transposes on the side. The CPU
// rounds in the same places and multiplies in fp32.
#pragma once

#include "ops/fp8.h"
#include "ops/qkv.h"

namespace engine::ops {

// Whether a bound on the activation's input gives a scale that is close enough for its output in e4m3.
bool bounds_closely(Activation activation);

// The gradient of a linear op's output as its weight's gradient takes it: with a column for each token, and one scale.
struct Fp8Columns {
  Tensor bytes, scale;
};

class Fp8Linear {
 public:
  explicit Fp8Linear(const Context& scratch) : scratch_(scratch) {}

  // Both hold their values after the next product. `input_rows` are those of the op's input.
  Tensor transposed(const Tensor& bytes, int64_t padded_rows, const Context& context) {
    return transposes_.add(bytes, padded_rows, context);
  }
  Fp8Columns columns_of(const Fp8& d_output, const Tensor& input_rows);

  // Room for a result of `columns`, with scales that are estimated from the product of `weight` and an input with
  // `rows`.
  Fp8 estimated(kernels::EstimateScales::Of result, const Tensor& rows, const Fp8Weight& weight, int64_t columns);

  // a weight^T + bias + addend. It has the type of the addend, which may be undefined.
  Tensor product(const Fp8& a, const Fp8Weight& weight, const Tensor& addend, const Context& context);

  Tensor project_qkv(const Fp8& x, const Fp8Weight& weight, const Attention& attention, const Tensor& unnormed,
                     const Context& context);

  // For an activation that is gated or `bounds_closely`. `kept`, if defined, takes the pre-activation of the former and
  // the slope of the latter.
  Operand linear_activation(const Fp8& x, const Fp8Weight& weight, Activation activation, const Tensor& kept);

  // What backward knows of that call.
  struct Activated {
    Activation activation;
    Tensor kept, input_rows, output_rows;
    Fp8Weight weight;
  };
  struct ActivationGradient {
    Fp8 d_pre_activation, recomputed;
  };
  ActivationGradient linear_activation_gradient(const Fp8& d_output, const Fp8Weight& weight, const Activated& forward,
                                                bool recompute, const Gradient& d_bias);

  // `input` is transposed too.
  void weight_gradient(const Fp8Columns& d_output, const Tensor& input, const Gradient& d_weight);

 private:
  const Context& scratch_;
  Transposes transposes_;
};

}  // namespace engine::ops
