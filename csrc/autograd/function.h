// What the autograd functions share. All of them are in C++, because small batches wait for the host.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "autograd/call.h"

namespace engine::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Autograd gives an edge to an optional tensor only if it is there, and cannot take an undefined one.
inline std::optional<Tensor> present(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// What a backward needs besides tensors, which are autograd's to keep, so that hooks and checkpointing see them.
template <class State>
struct Kept : torch::CustomClassHolder {
  explicit Kept(State given) : state(std::move(given)) {}

  static void put(AutogradContext* context, State state) {
    context->saved_data["state"] = at::IValue::make_capsule(c10::make_intrusive<Kept>(std::move(state)));
  }
  static State& in(AutogradContext* context) {
    return static_cast<Kept&>(*context->saved_data.at("state").toCapsule()).state;
  }

  State state;
};

// Where one backward leaves its parameters' gradients: in an Engine's buffers, or in tensors for autograd.
class GradientPlaces {
 public:
  explicit GradientPlaces(const Destinations& destinations)
      : buffers_(destinations ? destinations() : OptionalTensors()) {}

  // For parameter `index`. Without a buffer, `returned` becomes a new tensor like `parameter`.
  Gradient of(size_t index, const Tensor& parameter, Tensor& returned) const {
    if (index < buffers_.size() && buffers_[index]) return {*buffers_[index], true};
    return {returned = Context{parameter.device()}.take(parameter.sizes(), parameter.scalar_type())};
  }

 private:
  const OptionalTensors buffers_;
};

// The fused backward passes have no derivative of their own. Asking for one is an error, never a silent zero.
struct FirstOrderOnly : torch::autograd::Function<FirstOrderOnly> {
  // Call on a backward's results, with the tensors that they depend on. It acts only under create_graph.
  static void mark(variable_list& gradients, const variable_list& saved, const Tensor& d_output) {
    if (!at::GradMode::is_enabled()) return;
    variable_list sources{d_output, d_output.new_empty({0}).requires_grad_()};  // not every source is saved
    std::copy_if(saved.begin(), saved.end(), std::back_inserter(sources), [](const Tensor& t) { return t.defined(); });
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = apply(gradient, at::TensorList(sources));
    }
  }

  static Tensor forward(AutogradContext*, const Tensor& gradient, at::TensorList) { return gradient.clone(); }
  static variable_list backward(AutogradContext*, const variable_list&) {
    TORCH_CHECK(false, "bert-engine's fused ops do not support double backward (a gradient of their gradient)");
  }
};

}  // namespace engine::ops
