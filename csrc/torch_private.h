// Every use of torch's C++ internals, which any upgrade may change. It lies below all the folders.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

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

}  // namespace engine::ops
