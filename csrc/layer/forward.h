#pragma once

#include "layer/forward_ops.h"

namespace engine {

ForwardResult run_forward(const Pass::Setting& setting, bool for_backward);

}  // namespace engine
