// The fused backward passes have no derivative of their own. Asking for one is an error, never a silent zero.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace engine::ops {

struct FirstOrderOnly : torch::autograd::Function<FirstOrderOnly> {
  using Tensors = torch::autograd::variable_list;

  // Call on a backward's results, with the tensors that they depend on. It acts only under create_graph.
  static void mark(Tensors& gradients, const Tensors& saved, const at::Tensor& d_output) {
    if (!at::GradMode::is_enabled()) return;
    Tensors sources{d_output, d_output.new_empty({0}).requires_grad_()};  // not every source is saved
    std::copy_if(saved.begin(), saved.end(), std::back_inserter(sources),
                 [](const at::Tensor& t) { return t.defined(); });
    for (at::Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = apply(gradient, at::TensorList(sources));
    }
  }

  static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& gradient, at::TensorList) {
    return gradient.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext*, const Tensors&) {
    TORCH_CHECK(false, "bert-engine's fused ops do not support double backward (a gradient of their gradient)");
  }
};

}  // namespace engine::ops
