#include "ops/chain.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>

#include "ops/activation.h"
#include "ops/column_sums.h"
#include "torch_private.h"

namespace engine::ops {
namespace {

Tensor as_matrix(const Tensor& tensor) {
  if (!tensor.defined() || tensor.dim() == 2) return tensor;
  return tensor.reshape({c10::multiply_integers(tensor.sizes().begin(), tensor.sizes().end() - 1), tensor.size(-1)});
}

Tensor rows_of(const Tensor& tensor) { return dense(as_matrix(tensor)); }

// Rows that the kernels read as well as contiguous ones stay where they are, as the halves of one tensor do.
Tensor strided_rows(const Tensor& tensor) {
  const Tensor matrix = as_matrix(tensor);
  return matrix.stride(1) == 1 && (matrix.size(1) % 8 || has_aligned_rows(matrix)) ? matrix : dense(matrix);
}

// `matrix` with the leading dimensions of `like`.
Tensor shaped(const Tensor& matrix, const Tensor& like) {
  if (!matrix.defined() || like.dim() == 2) return matrix;
  at::DimVector shape(like.sizes());
  shape.back() = matrix.size(1);
  return matrix.view(shape);
}

Tensor gated_product(const Chain& chain, const Context& context) {
  const Operands operands{strided_rows(chain.x), strided_rows(chain.up)};
  Tensor product = context.take(operands.input.sizes(), chain.x.scalar_type());
  activate(*chain.activation, operands, product);
  return product;
}

// The gradients of a linear op's parameters.
struct LinearGradients {
  Gradient weight, bias;
};

LinearGradients gradients_for(const Tensor& weight, const Request& of_weight, const Request& of_bias, bool fp32,
                              const Context& context) {
  if (!weight.defined()) return {};
  const bool half = weight.element_size() == 2;
  const auto place = [&](const Request& request, at::IntArrayRef shape) -> Gradient {
    if (!request.wanted) return {};
    const Tensor& into = request.destination;
    if (!into.defined()) return {context.take(shape, fp32 && half ? at::kFloat : weight.scalar_type())};
    const at::ScalarType type = half ? at::kFloat : weight.scalar_type();
    TORCH_CHECK_VALUE(
        into.sizes() == shape && into.is_contiguous() && into.device() == context.device && into.scalar_type() == type,
        "a gradient's destination must be a contiguous ", name_of(type), " ", shape, " on ", context.device, "; got ",
        name_of(into.scalar_type()), " ", into.sizes(), " on ", into.device());
    return {into, true};
  };
  return {place(of_weight, weight.sizes()), place(of_bias, weight.sizes().slice(0, 1))};
}

// The gradients of `x` and `up`. The product is recomputed for the weight's gradient, in the same pass as theirs.
Operands gated_backward(const Chain& chain, const Tensor& d_output, const ChainInputs<Request>& requests,
                        const Gradient& d_weight, const Context& context) {
  if (!requests.x.wanted && !requests.up.wanted) {
    if (d_weight) linear_weight_gradient(d_output, gated_product(chain, context), d_weight, context);
    return {};
  }
  const Operands operands{strided_rows(chain.x), strided_rows(chain.up)};
  const auto place = [&](bool wanted) {
    return wanted ? context.take(operands.input.sizes(), d_output.scalar_type()) : Tensor();
  };
  const ActivationResults results{{place(requests.x.wanted), place(requests.up.wanted)}, place(bool(d_weight)), {}};
  linear_activation_gradient(d_output, dense(chain.second_weight), *chain.activation, operands, false, results,
                             context);
  linear_weight_gradient(d_output, results.output, d_weight, context);
  return results.gradients;
}

// The gradient of the first linear op's output. `d_bias` takes its column sums.
Tensor first_output_gradient(const Chain& chain, const Tensor& kept, const Tensor& d_output, const Gradient& d_bias,
                             const Context& context) {
  if (!chain.activation) {
    column_sums(d_output, d_bias, context);
    return d_output;
  }
  const Activation activation = *chain.activation;
  if (chain.second_weight.defined()) {
    return linear_activation_gradient(d_output, dense(chain.second_weight), kept, activation, chain.keep, false, d_bias,
                                      context)
        .d_pre_activation;
  }
  Tensor gradient = context.take(kept.sizes(), kept.scalar_type());
  activate_backward(activation, d_output, operands_in(kept, activation), false,
                    {operands_in(gradient, activation), {}, d_bias}, context);
  return gradient;
}

}  // namespace

ChainOutput chain_forward(const Chain& chain) {
  check_forward(chain);
  const Opaque opaque;
  const c10::DeviceGuard guard(chain.x.device());
  const Context context{chain.x.device()};
  const Linear first{dense(chain.first_weight), dense(chain.first_bias)};
  const Linear second{dense(chain.second_weight), dense(chain.second_bias)};
  if (!first.weight.defined()) return {shaped(linear(gated_product(chain, context), second, context), chain.x), {}};
  if (!chain.activation) return {shaped(linear(rows_of(chain.x), first, context), chain.x), {}};

  // With no GEMM to fuse it into, the activation's backward waits for memory, and a kept slope would save nothing.
  const Keep keep = chain.keep == Keep::fastest && !second.weight.defined() ? Keep::pre_activation : chain.keep;
  const auto [activated, kept] = linear_activation(rows_of(chain.x), first, *chain.activation, keep, context, context);
  if (!second.weight.defined()) return {shaped(activated, chain.x), {shaped(kept, chain.x), {}}};
  return {shaped(linear(activated, second, context), chain.x), {shaped(kept, chain.x), shaped(activated, chain.x)}};
}

ChainInputs<Tensor> chain_backward(const Chain& chain, const ChainSaved& saved, const Tensor& d_output,
                                   const ChainInputs<Request>& requests, bool fp32_parameters) {
  check_backward(chain, saved, d_output);
  const Opaque opaque;
  const c10::DeviceGuard guard(d_output.device());
  const Context context{d_output.device()};
  const LinearGradients first =
      gradients_for(chain.first_weight, requests.first_weight, requests.first_bias, fp32_parameters, context);
  const LinearGradients second =
      gradients_for(chain.second_weight, requests.second_weight, requests.second_bias, fp32_parameters, context);

  const Tensor d_rows = rows_of(d_output);
  column_sums(d_rows, second.bias, context);
  Operands d_inputs;
  if (!chain.first_weight.defined()) {
    d_inputs = gated_backward(chain, d_rows, requests, second.weight, context);
  } else {
    linear_weight_gradient(d_rows, rows_of(saved.activated), second.weight, context);
    if (requests.x.wanted || first.weight || first.bias) {
      const Tensor d_first = first_output_gradient(chain, rows_of(saved.kept), d_rows, first.bias, context);
      linear_weight_gradient(d_first, rows_of(chain.x), first.weight, context);
      if (requests.x.wanted) d_inputs.input = linear_input_gradient(d_first, dense(chain.first_weight), {}, context);
    }
  }
  const auto returned = [](const Gradient& gradient) { return gradient.accumulate ? Tensor() : gradient.into; };
  return {shaped(d_inputs.input, d_output), shaped(d_inputs.up, d_output), returned(first.weight), returned(first.bias),
          returned(second.weight),          returned(second.bias)};
}

}  // namespace engine::ops
