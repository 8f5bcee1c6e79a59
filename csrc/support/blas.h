// A GPU's GEMM state: the way to torch's cuBLASLt handle, and the cache of plans.
#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace engine::ops {

class Blas;

// One for each GPU, shared by the layers and the standalone ops. Null for the CPU.
std::shared_ptr<Blas> blas_of(at::Device device);

}  // namespace engine::ops
