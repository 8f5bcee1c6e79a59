#pragma once

#include <pybind11/pybind11.h>

#include "ops/optimizer.h"

namespace engine {

inline void bind_optimizer(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace py::literals;
  using MaybeTensor = std::optional<at::Tensor>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<kernels::UpdateRule>(module, "UpdateRule")
      .def(py::init<bool, double, double, double, double, bool, double, double, double, bool>(), "lamb"_a, "beta1"_a,
           "beta2"_a, "eps"_a, "weight_decay"_a, "bias_correction"_a, "lowest_trust"_a, "highest_trust"_a, "clipping"_a,
           "dynamic_loss_scale"_a);
  py::class_<ops::OptimizedParameter>(module, "OptimizedParameter")
      .def(py::init<at::Tensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, bool>(), "weight"_a, "gradient"_a,
           "mean"_a, "variance"_a, "copy"_a, "decays"_a);
  py::class_<ops::Optimizer>(module, "Optimizer")
      .def(py::init<std::vector<ops::OptimizedParameter>>())
      .def("round_copies", &ops::Optimizer::round_copies, WithoutGil())
      .def("step", &ops::Optimizer::step, WithoutGil());
}

}  // namespace engine
