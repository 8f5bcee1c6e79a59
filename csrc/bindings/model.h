// The ops around the stack of layers: embeddings, norms, dropout and the loss.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include "autograd/model.h"
#include "autograd/norm.h"

namespace engine {

inline void bind_model(pybind11::module_& module) {
  const auto without_gil = pybind11::call_guard<pybind11::gil_scoped_release>();
  module.def("embedding", &ops::differentiable_embedding, without_gil);
  module.def("norm", &ops::differentiable_norm, without_gil);
  module.def("dropout", &ops::differentiable_dropout, without_gil);
  module.def("cross_entropy", &ops::differentiable_cross_entropy, without_gil);
}

}  // namespace engine
