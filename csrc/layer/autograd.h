// The layer under autograd.
#pragma once

#include "autograd/call.h"
#include "layer/transformer_layer.h"

namespace engine {

// The output of `call`, whose parameters are `differentiated` or an Engine's copies of them. A pending backward keeps
// the layer alive.
Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, ops::Destinations destinations);

}  // namespace engine
