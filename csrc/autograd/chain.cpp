#include "autograd/chain.h"

#include "autograd/function.h"

namespace engine::ops {
namespace {

using Input = std::optional<Tensor>;

constexpr int kInputs = 6, kFirstParameter = 2;

template <class T>
std::array<T*, kInputs> each(ChainInputs<T>& inputs) {
  return {&inputs.x, &inputs.up, &inputs.first_weight, &inputs.first_bias, &inputs.second_weight, &inputs.second_bias};
}

bool needs_gradient(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

// As autocast does for F.linear.
Chain in_compute_type(Chain chain, std::optional<at::ScalarType> autocast, const ChainParameters& copies) {
  const auto tensors = each(chain);
  for (int i = 0; autocast && i < kInputs; ++i) {
    Tensor& tensor = *tensors[i];
    if (i >= kFirstParameter && copies[i - kFirstParameter]) tensor = *copies[i - kFirstParameter];
    if (tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble) {
      tensor = tensor.to(*autocast);
    }
  }
  return chain;
}

struct Call {
  std::optional<Activation> activation;
  std::array<bool, kInputs> present;
  bool fp32_parameters = false;
  Destinations destinations;
};

struct FusedChain : torch::autograd::Function<FusedChain> {
  // The inputs come once more one by one, which is how autograd finds them.
  static Tensor forward(AutogradContext* context, const Input&, const Input&, const Input&, const Input&, const Input&,
                        const Input&, Chain& given, std::optional<at::ScalarType> autocast, ChainBuffers& buffers) {
    const auto inputs = each(given);
    const auto needs = [](const Tensor* tensor) { return needs_gradient(*tensor); };
    given.keep = std::any_of(inputs.begin(), inputs.begin() + 4, needs) ? Keep::fastest : Keep::nothing;
    const Chain chain = in_compute_type(given, autocast, buffers.copies);
    const auto [output, saved] = chain_forward(chain);

    const bool reads_x = chain.up.defined() || needs_gradient(given.first_weight);
    context->save_for_backward({reads_x ? chain.x : Tensor(), chain.up, chain.first_weight, chain.second_weight,
                                saved.kept, needs_gradient(given.second_weight) ? saved.activated : Tensor()});
    Call call{chain.activation, {}, false, std::move(buffers.destinations)};
    for (int i = 0; i < kInputs; ++i) {
      call.present[i] = inputs[i]->defined();
      call.fp32_parameters |= i >= kFirstParameter && call.present[i] && inputs[i]->scalar_type() == at::kFloat;
    }
    Kept<Call>::put(context, std::move(call));
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const Call& call = Kept<Call>::in(context);
    const OptionalTensors destinations = call.destinations ? call.destinations() : OptionalTensors(kInputs);
    ChainInputs<Request> requests;
    for (int i = 0, edge = 0; i < kInputs; ++i) {
      Request& request = *each(requests)[i];
      request.wanted = call.present[i] && context->needs_input_grad(edge++);
      if (i >= kFirstParameter) request.destination = destinations[i - kFirstParameter].value_or(Tensor());
    }
    const variable_list saved = context->get_saved_variables();
    const Chain chain{{saved[0], saved[1], saved[2], {}, saved[3], {}}, call.activation, Keep::fastest};
    ChainInputs<Tensor> gradients =
        chain_backward(chain, {saved[4], saved[5]}, d_output[0], requests, call.fp32_parameters);

    variable_list result(kInputs + 3);
    for (int i = 0; i < kInputs; ++i) result[i] = std::move(*each(gradients)[i]);
    FirstOrderOnly::mark(result, saved, d_output[0]);
    return result;
  }
};

}  // namespace

Tensor differentiable_chain(Chain chain, std::optional<at::ScalarType> autocast, ChainBuffers buffers) {
  chain.keep = Keep::nothing;
  if (!at::GradMode::is_enabled()) return chain_forward(in_compute_type(chain, autocast, buffers.copies)).output;
  return FusedChain::apply(present(chain.x), present(chain.up), present(chain.first_weight), present(chain.first_bias),
                           present(chain.second_weight), present(chain.second_bias), chain, autocast, buffers);
}

}  // namespace engine::ops
