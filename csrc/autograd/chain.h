// A chain under autograd.
#pragma once

#include <array>

#include "autograd/call.h"
#include "ops/chain.h"

namespace engine::ops {

// The weights and biases, in the order of ChainInputs.
using ChainParameters = std::array<std::optional<Tensor>, 4>;

// An Engine's half-precision copies and gradient buffers.
struct ChainBuffers {
  ChainParameters copies;  // read in place of the parameters, where there are any
  Destinations destinations;
};

// The chain's output, recorded where a gradient may be wanted; `chain.keep` follows from that. Operands are cast to
// `autocast` inside, so that the GEMM itself gives an fp32 parameter its fp32 gradient.
Tensor differentiable_chain(Chain chain, std::optional<at::ScalarType> autocast, ChainBuffers buffers);

}  // namespace engine::ops
