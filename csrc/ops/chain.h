// The standalone fused ops, which are all parts of one chain: linear, activation, linear.
//
//   first                        a dense layer
//   first, activation            one with an activation
//   first, activation, second    a feed-forward block
//   gated activation, second     a gated linear op, on `x` and `up`
//
// Unlike the other ops, these take tensors as users give them: unchecked, with any strides and leading dimensions.
#pragma once

#include <optional>

#include "ops/linear.h"

namespace engine::ops {

// The tensors that can have a gradient, or something for each of them.
template <class T>
struct ChainInputs {
  T x, up, first_weight, first_bias, second_weight, second_bias;
};

struct Chain : ChainInputs<Tensor> {
  std::optional<Activation> activation;
  Keep keep;  // of an activation that follows the first linear op
};

// What backward needs besides the inputs. Both are undefined without a first linear op and an activation.
struct ChainSaved {
  Tensor kept;       // undefined under Keep::nothing
  Tensor activated;  // the input of the second linear op, if there is one
};

struct ChainOutput {
  Tensor output;
  ChainSaved saved;
};

ChainOutput chain_forward(const Chain& chain);

// A gradient that somebody asks for: added into `destination` where that is defined, and otherwise returned.
struct Request {
  bool wanted;
  Tensor destination;
};

// With `fp32_parameters`, a half type's weights and biases get fp32 gradients. The biases, and tensors that no wanted
// gradient depends on, may be undefined.
ChainInputs<Tensor> chain_backward(const Chain& chain, const ChainSaved& saved, const Tensor& d_output,
                                   const ChainInputs<Request>& requests, bool fp32_parameters);

// These raise unless the tensors fit together.
void check_forward(const Chain& chain);
void check_backward(const Chain& chain, const ChainSaved& saved, const Tensor& d_output);

}  // namespace engine::ops
