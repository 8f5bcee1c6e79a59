// The registry and its layers, and their parts on their own.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include "autograd/attention.h"
#include "autograd/rows.h"
#include "layer/autograd.h"
#include "layer/registry.h"
#include "ops/dropout_key.h"

namespace engine {
namespace layer_binding {

using Optional = std::optional<Tensor>;

template <class Field>
void read(Field& field, pybind11::handle value) {
  field = value.cast<Field>();
}
inline void read(Activation& field, pybind11::handle value) { field = activation_named(value.cast<std::string>()); }

inline LayerConfig config_of(const pybind11::dict& fields) {
  LayerConfig config;
#define READ(Type, name) read(config.name, fields[#name]);
  LAYER_CONFIG_FIELDS(READ)
#undef READ
  return config;
}

// Four numbers for each: its step, its block or -1, its scale and its dropout.
inline std::vector<Adapter> adapters_of(const std::vector<double>& numbers) {
  std::vector<Adapter> adapters;
  for (size_t i = 0; i + 3 < numbers.size(); i += 4) {
    const auto block = numbers[i + 1] < 0 ? std::nullopt : std::optional(int(numbers[i + 1]));
    adapters.push_back({Step(int(numbers[i])), block, float(numbers[i + 2]), numbers[i + 3]});
  }
  return adapters;
}

// The arguments are the fields of Python's `Call`.
inline Call call_of(Tensor x, std::vector<Tensor> tensors, std::vector<int> parts, at::ScalarType type,
                    const std::optional<std::vector<double>>& adapters, const Optional& bias,
                    const Optional& cu_seqlens, const Optional& positions, const Optional& frequencies,
                    const Optional& dropout_key, std::optional<int64_t> max_seqlen, bool causal, bool bias_is_learned,
                    bool fp8) {
  const Tensor none;
  return {std::move(x),
          {std::move(tensors), std::move(parts), adapters ? adapters_of(*adapters) : std::vector<Adapter>()},
          type,
          bias.value_or(none),
          cu_seqlens.value_or(none),
          positions.value_or(none),
          frequencies.value_or(none),
          dropout_key.value_or(none),
          max_seqlen.value_or(0),
          causal,
          bias_is_learned,
          fp8};
}

}  // namespace layer_binding

inline void bind_layer(pybind11::module_& module) {
  namespace py = pybind11;
  using layer_binding::Optional;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  static LayerRegistry& registry = LayerRegistry::instance();

  py::class_<Handover, std::shared_ptr<Handover>>(module, "Handover", py::module_local()).def(py::init());
  py::class_<Call>(module, "Call", py::module_local())
      .def(py::init(&layer_binding::call_of))
      .def_readonly("fp8", &Call::fp8)
      .def_readwrite("fp8_copies", &Call::fp8_copies)
      .def_readwrite("handover", &Call::handover)
      .def_readwrite("rows", &Call::rows);
  py::class_<Slot>(module, "Slot", py::module_local())
      .def_readonly_static("TOKENS", &Slot::kTokens)
      .def_readonly_static("PADDED_TOKENS", &Slot::kPaddedTokens)
      .def_readonly_static("TOKEN_MULTIPLE", &kernels::kFp8TokenMultiple)
      .def_readonly("shape", &Slot::shape)
      .def_readonly("dtype", &Slot::type)
      .def_readonly("on_host", &Slot::on_host);

  module.def("parameter_layout", [](const py::dict& fields) {
    constexpr const char* kRoles[] = {"weight", "bias", "scale", "shift", "input"};
    py::list rows;
    for (const Parameter& row : parameter_layout(layer_binding::config_of(fields))) {
      const auto list = [](at::IntArrayRef sizes) { return sizes.vec(); };
      rows.append(py::make_tuple(row.name, list(row.shape()), kRoles[int(row.role)], row.present, list(row.blocks)));
    }
    return rows;
  });
  module.def("create_layer", [](const py::dict& fields, bool has_workspace) {
    return registry.create(layer_binding::config_of(fields), has_workspace);
  });
  module.def("destroy_layer", [](int64_t id) { registry.destroy(id); });
  module.def("live_layers", [] { return registry.ids(); });
  module.def("release_workspaces", &Workspace::release_all);

  module.def(
      "layer",
      [](int64_t id, const Call& call, const std::vector<Tensor>& parameters, LayerDestinations destinations) {
        return differentiable_layer(registry.find(id), call, parameters, std::move(destinations));
      },
      WithoutGil());
  module.def(
      "layer_forward",
      [](int64_t id, const Call& call, bool for_backward) {
        ForwardResult result = registry.find(id)->forward(call, for_backward);
        std::vector<Tensor> saved;
        result.saved.move_onto(saved);
        return std::pair(result.output, saved);
      },
      WithoutGil());
  module.def(
      "layer_backward",
      [](int64_t id, const Call& call, const Tensor& d_output, const Optional& output, const OptionalTensors& saved,
         bool input_wanted, const std::vector<bool>& weights_wanted) {
        std::vector<Tensor> list;
        for (const Optional& tensor : saved) list.push_back(tensor.value_or(Tensor()));
        BackwardRequest request{
            d_output, output.value_or(Tensor()), Saved::from(list), input_wanted, {weights_wanted, {}, false}};
        BackwardResult result = registry.find(id)->backward(call, request);
        return std::tuple(result.d_x, result.d_bias, result.d_parameters);
      },
      WithoutGil());
  module.def("explain_layer", [](int64_t id, const Call& call) { return registry.find(id)->explain(call); });
  module.def("attends_in_library", [](int64_t id, const Call& call) {
    return ops::in_library(call.choose_attention(registry.find(id)->config()).path);
  });
  module.def("saved_layout",
             [](int64_t id, const Call& call) { return Saved::layout(registry.find(id)->config(), call); });

  pybind11::class_<ops::StandaloneAttention>(module, "Attention")
      .def(pybind11::init<int64_t, double, Tensor, std::optional<Tensor>, std::optional<int64_t>, double>())
      .def("forward", &ops::StandaloneAttention::forward, WithoutGil())
      .def("backward", &ops::StandaloneAttention::backward, WithoutGil());
  module.def("uses_hopper", &ops::uses_hopper);
  module.attr("FP8_MULTIPLE") = kernels::kFp8Multiple;
  module.def("draw_keys", &ops::draw_keys);
  module.def("packed_rows", &ops::packed_rows, WithoutGil());
  module.def("padded_rows", &ops::padded_rows, WithoutGil());
}

}  // namespace engine
