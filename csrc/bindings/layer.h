// The registry and its layers, and their parts on their own.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include "autograd/attention.h"
#include "autograd/norm.h"
#include "autograd/rows.h"
#include "layer/autograd.h"
#include "layer/registry.h"
#include "ops/dropout_key.h"

namespace engine {

inline void bind_layer(pybind11::module_& module) {
  namespace py = pybind11;
  using Optional = std::optional<Tensor>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  static LayerRegistry& registry = LayerRegistry::instance();

  py::class_<Call>(module, "Call", py::module_local())
      .def(py::init<Tensor, std::vector<Tensor>, Optional, Optional, Optional, int64_t, bool, bool>());
  py::class_<Slot>(module, "Slot", py::module_local())
      .def_readonly_static("TOKENS", &Slot::kTokens)
      .def_readonly("shape", &Slot::shape)
      .def_readonly("dtype", &Slot::type)
      .def_readonly("on_host", &Slot::on_host);

  module.def("create_layer", [](const py::dict& fields, bool has_workspace) {
    LayerConfig config;
    const auto read = [&](auto& field, const char* name) {
      field = fields[name].cast<std::decay_t<decltype(field)>>();
    };
    read(config.hidden_size, "hidden_size");
    read(config.heads, "heads");
    read(config.intermediate_size, "intermediate_size");
    config.activation = activation_named(fields["activation"].cast<std::string>());
    read(config.pre_layer_norm, "pre_layer_norm");
    read(config.layer_norm_eps, "layer_norm_eps");
    read(config.attention_dropout, "attn_dropout_ratio");
    read(config.attention_output_dropout, "attention_output_dropout");
    read(config.output_dropout, "hidden_dropout_ratio");
    read(config.gelu_checkpoint, "gelu_checkpoint");
    read(config.normalize_invertible, "normalize_invertible");
    read(config.test_gemm, "test_gemm");
    read(config.expected_tokens, "expected_tokens");
    return registry.create(config, has_workspace);
  });
  module.def("destroy_layer", [](int64_t id) { registry.destroy(id); });
  module.def("live_layers", [] { return registry.ids(); });
  module.def("release_workspaces", &Workspace::release_all);

  module.def(
      "layer",
      [](int64_t id, const Call& call, const std::vector<Tensor>& parameters, Destinations destinations) {
        return differentiable_layer(registry.find(id), call, parameters, std::move(destinations));
      },
      WithoutGil());
  module.def(
      "layer_forward",
      [](int64_t id, const Call& call, bool for_backward) {
        ForwardResult result = registry.find(id)->forward(call, for_backward);
        return std::pair(result.output, result.saved.flatten());
      },
      WithoutGil());
  module.def(
      "layer_backward",
      [](int64_t id, const Call& call, const Tensor& d_output, const Optional& output, const OptionalTensors& saved,
         bool input_wanted, const std::vector<bool>& weights_wanted) {
        BackwardResult result =
            registry.find(id)->backward(call, {d_output, output.value_or(Tensor()), Saved::from(saved), input_wanted,
                                               weights_wanted, OptionalTensors(Weights::kCount)});
        return std::tuple(result.d_x, result.d_bias, result.weights.returned());
      },
      WithoutGil());
  module.def("explain_layer", [](int64_t id, const Call& call) { return registry.find(id)->explain(call); });
  module.def("attends_in_library", [](int64_t id, const Call& call) {
    return ops::in_library(call.choose_attention(registry.find(id)->config()).path);
  });
  module.def("saved_layout", [](int64_t id, const Call& call) {
    const LayerConfig config = registry.find(id)->config();
    return Saved::layout(config, call.x.scalar_type(), call.choose_attention(config).path);
  });

  pybind11::class_<ops::StandaloneAttention>(module, "Attention")
      .def(pybind11::init<int64_t, double, Tensor, std::optional<Tensor>, std::optional<int64_t>, double>())
      .def("forward", &ops::StandaloneAttention::forward, WithoutGil())
      .def("backward", &ops::StandaloneAttention::backward, WithoutGil());
  module.def("draw_keys", &ops::draw_keys);
  module.def("packed_rows", &ops::packed_rows, WithoutGil());
  module.def("padded_rows", &ops::padded_rows, WithoutGil());
  module.def("dropout", &ops::standalone_dropout, WithoutGil());
  module.def("norm_forward", &ops::standalone_norm, WithoutGil());
  module.def("norm_backward", &ops::standalone_norm_gradient, WithoutGil());
}

}  // namespace engine
