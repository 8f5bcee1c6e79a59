// What every op is given besides its operands, and the bridge from tensors to kernel arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "kernels/types.h"
#include "torch_private.h"

namespace engine::ops {

using at::Tensor;
using OptionalTensors = std::vector<std::optional<Tensor>>;

class Blas;
class PendingSums;

// A source of scratch tensors.
class Memory {
 public:
  virtual Tensor take(at::IntArrayRef shape, at::ScalarType type) = 0;

 protected:
  ~Memory() = default;
};

struct Context {
  at::Device device;
  bool time_gemms = false;              // time the GEMM algorithms and keep the fastest
  Memory* memory = nullptr;             // null: torch's allocator
  Blas* blas = nullptr;                 // null: the device's is looked up
  PendingSums* pending_sums = nullptr;  // null: an op finishes its own column sums

  // A contiguous, uninitialised tensor for an op's result.
  Tensor take(at::IntArrayRef shape, at::ScalarType type) const;
  // One for an op's own use, which is freed when the op returns.
  Tensor temporary(at::IntArrayRef shape, at::ScalarType type) const;
};

// A contiguous tensor that takes a parameter's gradient: of the op's type, or fp32 beside a half type. It is
// undefined where nobody wants that gradient, and the op then skips the work.
struct Gradient {
  Tensor into;
  bool accumulate = false;

  explicit operator bool() const { return into.defined(); }
};

Type type_of(at::ScalarType type);
inline Type type_of(const Tensor& tensor) { return type_of(tensor.scalar_type()); }

// All of these map an undefined tensor to a null pointer.
template <class T = void>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}
inline Values values(const Tensor& tensor) {
  return tensor.defined() ? Values{tensor.data_ptr(), type_of(tensor)} : Values{};
}
inline Destination destination(const Gradient& gradient) {
  return gradient ? Destination{gradient.into.data_ptr(), type_of(gradient.into), gradient.accumulate} : Destination{};
}

// `tensor` itself where it is contiguous and starts on 16 bytes, and otherwise a copy that is.
Tensor dense(const Tensor& tensor);

// As Python prints it: torch.bfloat16.
std::string name_of(at::ScalarType type);

// Raises for a tensor without memory of its own that kernels can read: a sparse, nested, sharded or fake one.
void check_plain(const Tensor& tensor, const char* name);

// Raises unless this build has kernels for `device`.
void check_device(at::Device device);

// Whether the Hopper kernels run on `device`. BERT_ENGINE_HOPPER=0 turns them off.
bool uses_hopper(at::Device device);

// The GPU with torch's current stream. The caller holds a device guard.
Gpu gpu_of(at::Device device);

template <class Kernel>
void launch(const Kernel& kernel, [[maybe_unused]] at::Device device) {
#ifdef WITH_CUDA
  if (device.is_cuda()) return kernel.on_cuda(gpu_of(device));
#endif
  kernel.on_cpu();
}

// For a kernel that a GPU has only where `uses_hopper`.
template <class Kernel>
void launch_on_hopper_or_cpu(const Kernel& kernel, [[maybe_unused]] at::Device device) {
#ifdef WITH_SM90
  if (device.is_cuda()) return kernel.on_cuda(gpu_of(device));
#endif
  TORCH_INTERNAL_ASSERT(device.is_cpu());
  kernel.on_cpu();
}

}  // namespace engine::ops
