// The layer under autograd. It is in C++ because small batches wait for the host.
#pragma once

#include <functional>

#include "layer/transformer_layer.h"

namespace engine {

// Asked at each backward where to add the gradient of each of the parameters' tensors. May be empty.
using Destinations = std::function<OptionalTensors()>;

// The output of `call`, whose parameters are `differentiated` or an Engine's copies of them. A pending backward keeps
// the layer alive.
Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, Destinations destinations);

}  // namespace engine
