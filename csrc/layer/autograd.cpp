#include "layer/autograd.h"

#include "autograd/function.h"

namespace engine {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Pending {
  std::shared_ptr<BertTransformerLayer> layer;
  ops::Destinations destinations;
  Call call;  // without its tensors, once forward has saved them
};

struct FusedLayer : torch::autograd::Function<FusedLayer> {
  static Tensor forward(AutogradContext* context, const Tensor&, const std::optional<Tensor>&, at::TensorList,
                        Pending& pending) {
    auto [output, own] = pending.layer->forward(pending.call, true);
    const LayerConfig& config = pending.layer->config();
    variable_list saved;
    pending.call.each_tensor([&](Tensor& tensor) { saved.push_back(std::move(tensor)); });
    saved.push_back(config.normalize_invertible && !config.pre_layer_norm ? output : Tensor());
    for (const std::optional<Tensor>& tensor : own.flatten()) saved.push_back(tensor.value_or(Tensor()));
    context->save_for_backward(std::move(saved));
    ops::Kept<Pending>::put(context, std::move(pending));
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const Pending& pending = ops::Kept<Pending>::in(context);
    const variable_list saved = context->get_saved_variables();
    auto next = saved.begin();
    Call call = pending.call;
    call.each_tensor([&](Tensor& tensor) { tensor = *next++; });

    GradientRequest weights{{}, pending.destinations ? pending.destinations() : OptionalTensors(), true};
    for (size_t i = 0; i < call.parameters.tensors.size(); ++i) {
      weights.wanted.push_back(context->needs_input_grad((call.bias.defined() ? 2 : 1) + i));
    }
    BackwardResult result = pending.layer->backward(
        call, {d_output[0], *next, Saved::from({next + 1, saved.end()}), context->needs_input_grad(0), weights});

    variable_list gradients{result.d_x, result.d_bias};
    gradients.insert(gradients.end(), result.d_parameters.begin(), result.d_parameters.end());
    ops::FirstOrderOnly::mark(gradients, saved, d_output[0]);
    gradients.emplace_back();  // for `pending`
    return gradients;
  }
};

}  // namespace

Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, ops::Destinations destinations) {
  Pending pending{std::move(layer), std::move(destinations), call};
  return FusedLayer::apply(call.x, ops::present(call.bias), at::TensorList(differentiated), pending);
}

}  // namespace engine
