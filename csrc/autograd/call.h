// What a call from Python into an op brings, and sets up.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <functional>

#include "support/context.h"
#include "torch_private.h"

namespace engine::ops {

// Asked at each backward where an Engine wants each parameter's gradient added. May be empty.
using Destinations = std::function<OptionalTensors()>;

// The context of a call on the device of `tensor`, which is current for as long as this lives.
struct Entered : Context {
  explicit Entered(const Tensor& tensor) : Context{tensor.device()}, on_device(device) {
    check_device(device);
    check_plain(tensor, "the input");
  }

  const c10::DeviceGuard on_device;
  const Opaque opaque;
};

}  // namespace engine::ops
