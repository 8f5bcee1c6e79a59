#pragma once

#include <pybind11/pybind11.h>

namespace engine {

inline void bind_dense(pybind11::module_& module) {}

}  // namespace engine
