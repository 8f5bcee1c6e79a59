#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include "kernels/rules/passes.h"
#include "ops/batched_product.h"
#include "ops/optimizer.h"
#include "support/side_stream.h"

namespace engine {

inline void bind_optimizer(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace py::literals;
  using kernels::Rule;
  using Maybe = std::optional<at::Tensor>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::enum_<Rule>(module, "Rule").value("adamw", Rule::adamw).value("lamb", Rule::lamb).value("muon", Rule::muon);
  py::class_<kernels::UpdateSettings>(module, "UpdateSettings")
      .def(py::init<double, double, double, double, bool, double, double, double, double, bool>(), "peak_rate"_a,
           "beta1"_a, "beta2"_a, "eps"_a, "bias_correction"_a, "lowest_trust"_a, "highest_trust"_a, "momentum"_a,
           "clipping"_a, "dynamic_loss_scale"_a);
  py::class_<ops::OptimizedParameter>(module, "OptimizedParameter")
      .def(
          py::init<Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Rule, double, double, double, bool>(),
          "weight"_a, "copy"_a, "fp8_bytes"_a, "fp8_range"_a, "gradient"_a = py::none(), "mean"_a = py::none(),
          "variance"_a = py::none(), "direction"_a = py::none(), "updates"_a = py::none(), "rule"_a = Rule::adamw,
          "peak_rate"_a = 0., "weight_decay"_a = 0., "direction_gain"_a = 1., "overwritten"_a = false);
  py::class_<ops::Optimizer> optimizer(module, "Optimizer");
  optimizer.def(py::init<std::vector<ops::OptimizedParameter>, kernels::UpdateSettings, at::Tensor, at::Tensor>())
      .def("round_copies", &ops::Optimizer::round_copies, WithoutGil())
      .def("leave_stale", &ops::Optimizer::leave_stale)
      .def("measure", &ops::Optimizer::measure, WithoutGil())
      .def("decide", &ops::Optimizer::decide, WithoutGil())
      .def("apply_AdamW_to", &ops::Optimizer::apply_adamw_to, "first"_a, "end"_a, "in_background"_a, WithoutGil())
      .def("slot_sums", &ops::Optimizer::slot_sums)
      .def("finish", &ops::Optimizer::finish, WithoutGil());
#define BIND_PASS(Pass) optimizer.def("apply_" #Pass, &ops::Optimizer::apply<kernels::Pass>, WithoutGil());
  FOR_EACH_OPTIMIZER_PASS(BIND_PASS)
#undef BIND_PASS
  module.def("batched_product", &ops::batched_product, "output"_a, "a"_a, "b"_a, "addend"_a, "alpha"_a, "beta"_a,
             WithoutGil());
  module.def("symmetric_product", &ops::symmetric_product, "output"_a, "a"_a, "addend"_a, "alpha"_a, "beta"_a,
             WithoutGil());
  module.def("side_by_side", [](c10::Device device, const std::vector<std::function<void()>>& works) {
    ops::side_by_side(device, works);
  });
}

}  // namespace engine
