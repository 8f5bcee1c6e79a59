#pragma once

#include "ops/context.h"

namespace engine::ops {

// torch.randint(lowest, lowest + 2**62, (1,)) on a GPU, in a fraction of its host time.
Tensor draw_key(at::Device device, int64_t lowest);

}  // namespace engine::ops
