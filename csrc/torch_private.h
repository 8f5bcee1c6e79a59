// Every use of torch's C++ internals, which any upgrade may change. It lies below all the folders.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace torch::autograd {
template <class Function>
struct CppNode;
}

namespace engine::ops {

// Hides the inside of a fused op from torch, for as long as it lives. Every entry to the ops holds one.
struct Opaque {
  // Autograd must not see a result as a view, or it would refuse to let the caller change it in place.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  // Selective checkpointing is a dispatch mode that answers a call with an earlier call's result. Here that would be
  // a buffer of another size, or a product that was never written.
  const c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

// On the current GPU. It goes past the dispatcher, which costs more than the allocator.
inline at::Tensor empty_from(c10::Allocator* gpu_allocator, at::IntArrayRef shape, at::ScalarType type) {
  return at::detail::empty_generic(shape, gpu_allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), type,
                                   std::nullopt);
}

// A contiguous tensor on the memory of `buffer`, from its byte `start` on. It is no view to autograd, and costs a
// fraction of one or of an allocation.
inline at::Tensor part_of(const at::Tensor& buffer, int64_t start, at::IntArrayRef shape, at::ScalarType type) {
  const c10::DispatchKeySet backend(buffer.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor part = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(buffer.storage()), backend,
                                                             c10::scalarTypeToTypeMeta(type));
  part.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  part.unsafeGetTensorImpl()->set_storage_offset((buffer.storage_offset() * buffer.element_size() + start) /
                                                 c10::elementSize(type));
  return part;
}

inline c10::StreamId current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device).id();
}

// A count of its edits in place, or -1 for a tensor that keeps none.
inline int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? -1 : tensor._version(); }

inline void mark_edited(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

// The context of the call of `Function` that made `tensor`. Null if another made it, or a hook sees its gradient first.
template <class Function>
auto* unhooked_maker_of(const at::Tensor& tensor) {
  auto* node = dynamic_cast<torch::autograd::CppNode<Function>*>(tensor.grad_fn().get());
  return node && node->tensor_pre_hooks().empty() && node->pre_hooks().empty() ? &node->ctx_ : nullptr;
}

}  // namespace engine::ops
