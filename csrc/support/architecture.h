// The architecture of the kernels that run on a device.
#pragma once

#include <c10/core/Device.h>

namespace engine::ops {

// As 90 for sm_90; 0 for the CPU, and for a GPU that this build has no kernels for.
int architecture_of(c10::Device device);

}  // namespace engine::ops
