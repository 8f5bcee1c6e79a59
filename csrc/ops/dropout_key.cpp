#include "ops/dropout_key.h"

#include <c10/core/DeviceGuard.h>

#include "kernels/dropout_key.h"

#ifdef WITH_CUDA
#include <ATen/Context.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace engine::ops {

std::vector<Tensor> draw_keys(at::Device device, [[maybe_unused]] int64_t lowest, int count) {
  if (count <= 0) return {};
  check_device(device);
  TORCH_CHECK_VALUE(device.is_cuda() && device.has_index(), "a key is drawn here only on a numbered GPU; got ", device);
  const c10::DeviceGuard on_device(device);
  const Tensor all = Context{device}.take({count}, at::kLong);
#ifdef WITH_CUDA
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  const at::PhiloxCudaState state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(4 * count);
  int64_t* into = pointer<int64_t>(all);
  const auto kernel =
      state.captured_ ? kernels::DrawKeys{0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr, lowest, into}
                      : kernels::DrawKeys{state.seed_.val, state.offset_.val, nullptr, nullptr, lowest, into};
  kernel.on_cuda(count, gpu_of(device));
#endif
  if (count == 1) return {all};
  std::vector<Tensor> keys;
  for (int i = 0; i < count; ++i) keys.push_back(part_of(all, i * sizeof(int64_t), {1}, at::kLong));
  return keys;
}

}  // namespace engine::ops
