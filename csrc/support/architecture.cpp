#include "support/architecture.h"

#ifdef WITH_CUDA
#include <c10/cuda/CUDAFunctions.h>

#include "kernels/architecture.h"
#endif

namespace engine::ops {

int architecture_of([[maybe_unused]] c10::Device device) {
#ifdef WITH_CUDA
  if (device.is_cuda()) return compiled_architecture(device.has_index() ? device.index() : c10::cuda::current_device());
#endif
  return 0;
}

}  // namespace engine::ops
