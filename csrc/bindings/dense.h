// The table of activations, and the chain behind the standalone fused ops.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <array>

#include "autograd/chain.h"
#include "cpu/product.h"

namespace engine {
namespace chain_binding {

using OptionalTensor = std::optional<at::Tensor>;
using Name = std::optional<std::string_view>;
// In the order of ops::ChainInputs.
template <class T>
using Six = std::array<T, 6>;

inline at::Tensor tensor(const OptionalTensor& given) { return given.value_or(at::Tensor()); }

template <size_t size>
ops::Chain chain(const std::array<OptionalTensor, size>& in, Name activation, int keep) {
  return {{tensor(in[0]), tensor(in[1]), tensor(in[2]), tensor(in[3]), tensor(in[4]), tensor(in[5])},
          activation ? std::optional(activation_named(*activation)) : std::nullopt,
          ops::Keep(keep)};
}

inline at::Tensor differentiable(const Six<OptionalTensor>& inputs, Name activation,
                                 std::optional<at::ScalarType> autocast, const ops::ChainParameters& copies,
                                 ops::Destinations destinations) {
  return ops::differentiable_chain(chain(inputs, activation, 0), autocast, {copies, std::move(destinations)});
}

inline auto forward(const Six<OptionalTensor>& inputs, Name activation, int keep) {
  const auto [output, saved] = ops::chain_forward(chain(inputs, activation, keep));
  return std::tuple(output, saved.kept, saved.activated);
}

// `saved` holds the inputs, and then the two tensors of ops::ChainSaved.
inline Six<at::Tensor> backward(const at::Tensor& d_output, const std::array<OptionalTensor, 8>& saved, Name activation,
                                int keep, const Six<bool>& wanted) {
  const auto request = [&](int i) { return ops::Request{wanted[i], {}}; };
  const auto d = ops::chain_backward(chain(saved, activation, keep), {tensor(saved[6]), tensor(saved[7])}, d_output,
                                     {request(0), request(1), request(2), request(3), request(4), request(5)}, false);
  return {d.x, d.up, d.first_weight, d.first_bias, d.second_weight, d.second_bias};
}

}  // namespace chain_binding

inline void bind_dense(pybind11::module_& module) {
  module.def("activation_names", [] {
    std::vector<std::string_view> names;
    for (const ActivationRow& row : kActivations) names.push_back(row.name);
    return names;
  });
  module.def("prefers_own_product", &cpu::prefers_own_product);
  module.def("is_gated", [](std::string_view name) { return is_gated(activation_named(name)); });
  module.def("chain", chain_binding::differentiable, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("chain_forward", chain_binding::forward, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("chain_backward", chain_binding::backward, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace engine
