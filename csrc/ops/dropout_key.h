#pragma once

#include <vector>

#include "support/context.h"

namespace engine::ops {

// What `count` calls of torch.randint(lowest, lowest + 2**62, (1,)) give on a GPU, in one launch.
std::vector<Tensor> draw_keys(at::Device device, int64_t lowest, int count);

}  // namespace engine::ops
