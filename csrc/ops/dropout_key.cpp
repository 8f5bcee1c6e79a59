#include "ops/dropout_key.h"

#include <c10/core/DeviceGuard.h>

#include "kernels/dropout_key.h"

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace engine::ops {

Tensor draw_key(at::Device device, [[maybe_unused]] int64_t lowest) {
  check_device(device);
  TORCH_CHECK_VALUE(device.is_cuda() && device.has_index(), "a key is drawn here only on a numbered GPU; got ", device);
  const c10::DeviceGuard on_device(device);
  const Tensor key = Context{device}.take({1}, at::kLong);
#ifdef WITH_CUDA
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  const std::lock_guard lock(generator.mutex());
  const at::PhiloxCudaState state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(4);
  int64_t* into = pointer<int64_t>(key);
  const auto kernel =
      state.captured_ ? kernels::DrawKey{0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr, lowest, into}
                      : kernels::DrawKey{state.seed_.val, state.offset_.val, nullptr, nullptr, lowest, into};
  kernel.on_cuda(gpu_of(device));
#endif
  return key;
}

}  // namespace engine::ops
