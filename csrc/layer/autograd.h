// The layer under autograd.
#pragma once

#include "autograd/call.h"
#include "layer/transformer_layer.h"

namespace engine {

// Asked at each backward for a GradientRequest's `destinations` and `overwrites`. May be empty.
using LayerDestinations = std::function<std::pair<OptionalTensors, std::vector<bool>>()>;

// The output of `call`, whose parameters are `differentiated` or an Engine's copies of them. A pending backward keeps
// the layer alive.
Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, LayerDestinations destinations);

}  // namespace engine
