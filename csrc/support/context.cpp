#include "support/context.h"

#include <ATen/ops/empty.h>

#include <cstdlib>
#include <string_view>

#include "support/architecture.h"

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace engine::ops {

Tensor Context::take(at::IntArrayRef shape, at::ScalarType type) const {
  return memory ? memory->take(shape, type) : temporary(shape, type);
}

Tensor Context::temporary(at::IntArrayRef shape, at::ScalarType type) const {
#ifdef WITH_CUDA
  if (device.is_cuda() && device.index() == c10::cuda::current_device()) {
    return empty_from(at::cuda::getCUDADeviceAllocator(), shape, type);  // a layer takes thirty tensors a step
  }
#endif
  return at::empty(shape, at::TensorOptions(device).dtype(type));
}

Type type_of(at::ScalarType type) {
  switch (type) {
    case at::kDouble: return Type::fp64;
    case at::kFloat: return Type::fp32;
    case at::kHalf: return Type::fp16;
    case at::kBFloat16: return Type::bf16;
    default: TORCH_CHECK_TYPE(false, "a floating-point tensor is needed; got ", name_of(type));
  }
}

Tensor dense(const Tensor& tensor) {
  if (!tensor.defined() || (tensor.is_contiguous() && is_aligned(tensor.data_ptr()))) return tensor;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

std::string name_of(at::ScalarType type) { return "torch." + std::string(c10::getDtypeNames(type).first); }

void check_plain(const Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
                       (tensor.numel() == 0 || tensor.storage().data()),
                   name, " must be a plain dense tensor; got one that is sparse, nested, sharded or without memory");
}

void check_device(at::Device device) {
  if (device.is_cpu()) return;
  TORCH_CHECK_VALUE(device.is_cuda(), "bert-engine runs on cpu and cuda; got a tensor on ", device);
  TORCH_CHECK_VALUE(architecture_of(device),
                    "bert-engine needs an NVIDIA GPU of compute capability 7.5 or more, which ", device,
                    " is not; `bert-engine doctor` says what it found");
}

bool uses_hopper([[maybe_unused]] at::Device device) {
#ifdef WITH_SM90
  const char* setting = std::getenv("BERT_ENGINE_HOPPER");
  if (setting && std::string_view(setting) == "0") return false;
  return architecture_of(device) == 90;
#else
  return false;
#endif
}

#ifdef WITH_CUDA
Gpu gpu_of(at::Device device) {
  // Autograd's threads may reach a driver call, such as the making of a tensor map, before anything binds a context.
  thread_local int bound = -1;
  if (bound != device.index()) C10_CUDA_CHECK(cudaSetDevice(bound = device.index()));
  return {c10::cuda::getCurrentCUDAStream(device.index()).stream(), device.index(),
          at::cuda::getDeviceProperties(device.index())->multiProcessorCount};
}
#endif

}  // namespace engine::ops
