#pragma once

#include <pybind11/pybind11.h>

#include "kernels/activation_table.h"

namespace engine {

inline void bind_dense(pybind11::module_& module) {
  module.def("activation_names", [] {
    std::vector<std::string_view> names;
    for (const ActivationRow& row : kActivations) names.push_back(row.name);
    return names;
  });
  module.def("is_gated", [](std::string_view name) { return is_gated(activation_named(name)); });
}

}  // namespace engine
