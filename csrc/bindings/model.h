// The ops around the stack of layers: embeddings and the loss.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <tuple>
#include <vector>

#include "ops/cross_entropy.h"
#include "ops/embedding.h"
#include "torch_private.h"

namespace engine {
namespace model_bindings {

using at::Tensor;
using ops::dense;

// The context of a call on the device of `tensor`, which is current for as long as this lives.
struct Call : ops::Context {
  c10::DeviceGuard guard;
  ops::Opaque opaque;

  explicit Call(const Tensor& tensor) : ops::Context{tensor.device()}, guard(device) { ops::check_device(device); }
};

inline Tensor embedding_forward(const std::vector<Tensor>& tables, const std::vector<Tensor>& ids,
                                at::ScalarType type) {
  return ops::embedding(tables, ids, type, Call(tables.at(0)));
}

inline void embedding_backward(const Tensor& d_output, const std::vector<Tensor>& ids,
                               const std::vector<Tensor>& d_tables) {
  ops::embedding_gradient(dense(d_output), ids, d_tables, Call(d_output));
}

inline auto cross_entropy_forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& labels,
                                  int64_t classes) {
  auto scores = ops::linear_cross_entropy(dense(x), {dense(weight), dense(bias)}, labels, classes, Call(x));
  return std::tuple(scores.logits, scores.of_rows, scores.total);
}

// Adds into `d_weight` and `d_bias`.
inline Tensor cross_entropy_backward(const Tensor& d_loss, const Tensor& x, const Tensor& weight, const Tensor& labels,
                                     const Tensor& logits, const Tensor& of_rows, const Tensor& total, int64_t classes,
                                     const std::optional<Tensor>& d_weight, const std::optional<Tensor>& d_bias) {
  return ops::linear_cross_entropy_gradient(d_loss, dense(x), dense(weight), labels, classes, {logits, of_rows, total},
                                            {d_weight.value_or(Tensor()), true}, {d_bias.value_or(Tensor()), true},
                                            Call(x));
}

}  // namespace model_bindings

inline void bind_model(pybind11::module_& module) {
  const auto without_gil = pybind11::call_guard<pybind11::gil_scoped_release>();
  module.def("embedding_forward", model_bindings::embedding_forward, without_gil);
  module.def("embedding_backward", model_bindings::embedding_backward, without_gil);
  module.def("cross_entropy_forward", model_bindings::cross_entropy_forward, without_gil);
  module.def("cross_entropy_backward", model_bindings::cross_entropy_backward, without_gil);
}

}  // namespace engine
