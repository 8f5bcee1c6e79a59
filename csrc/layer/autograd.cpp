#include "layer/autograd.h"

#include "autograd/function.h"

namespace engine {
namespace {

using ops::AutogradContext;
using ops::variable_list;

// Takes the rounded copy of a gradient from the backward of one layer to that of the layer below. The copy serves only
// if that very gradient arrives, unchanged; since it is held here, autograd adds no other to it in place.
class Relay {
 public:
  Relay(at::ScalarType type, ops::Forms forms) : type(type), forms(forms) {}

  void put(const Tensor& gradient, const ops::Operand& rounded) {
    const std::lock_guard lock(mutex_);
    gradient_ = gradient, rounded_ = rounded, version_ = ops::version_of(gradient);
  }

  ops::Operand take(const Tensor& arrived) {
    const std::lock_guard lock(mutex_);
    const Tensor gradient = std::move(gradient_);
    const ops::Operand rounded = std::move(rounded_);
    return arrived.is_same(gradient) && version_ >= 0 && version_ == ops::version_of(arrived) ? rounded
                                                                                              : ops::Operand();
  }

  const at::ScalarType type;
  const ops::Forms forms;

 private:
  std::mutex mutex_;
  Tensor gradient_;
  ops::Operand rounded_;
  int64_t version_ = -1;
};

struct Pending {
  std::shared_ptr<BertTransformerLayer> layer;
  LayerDestinations destinations;
  Call call;                     // without its tensors, once forward has saved them
  std::unique_ptr<Relay> relay;  // null where backward has no use for one
};

struct FusedLayer : torch::autograd::Function<FusedLayer> {
  static Tensor forward(AutogradContext* context, const Tensor&, const std::optional<Tensor>&, at::TensorList,
                        Pending& pending) {
    auto [output, own] = pending.layer->forward(pending.call, true);
    pending.call.handover.reset();  // it holds the output, which holds this
    if (const auto type = pending.layer->rounds_gradient_to(pending.call))
      pending.relay = std::make_unique<Relay>(*type, pending.call.forms_of_gradient(kOutput));
    const LayerConfig& config = pending.layer->config();
    variable_list saved;
    pending.call.each_tensor([&](Tensor& tensor) { saved.push_back(std::move(tensor)); });
    saved.push_back(config.normalize_invertible && !config.pre_layer_norm ? output : Tensor());
    own.move_onto(saved);
    context->save_for_backward(std::move(saved));
    ops::Kept<Pending>::put(context, std::move(pending));
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const Pending& pending = ops::Kept<Pending>::in(context);
    const variable_list saved = context->get_saved_variables();
    const Tensor* next = saved.data();
    Call call = pending.call;
    call.each_tensor([&](Tensor& tensor) { tensor = *next++; });

    BackwardRequest request{d_output[0],
                            *next,
                            Saved::from({next + 1, saved.data() + saved.size()}),
                            context->needs_input_grad(0),
                            {{}, {}, true}};
    if (pending.destinations)
      std::tie(request.weights.destinations, request.weights.overwrites) = pending.destinations();
    for (size_t i = 0; i < call.parameters.tensors.size(); ++i) {
      request.weights.wanted.push_back(context->needs_input_grad((call.bias.defined() ? 2 : 1) + i));
    }
    Relay* below = request.input_wanted ? relay_below(call) : nullptr;
    if (pending.relay) request.d_output_rounded = pending.relay->take(d_output[0]);
    if (below) request.rounded_wanted = below->forms;
    BackwardResult result = pending.layer->backward(call, request);
    if (below) below->put(result.d_x, result.d_x_rounded);

    variable_list gradients{result.d_x, result.d_bias};
    gradients.insert(gradients.end(), result.d_parameters.begin(), result.d_parameters.end());
    ops::FirstOrderOnly::mark(gradients, saved, d_output[0]);
    gradients.emplace_back();  // for `pending`
    return gradients;
  }

  static Relay* relay_below(const Call& call);
};

Relay* FusedLayer::relay_below(const Call& call) {
  AutogradContext* maker = call.x.scalar_type() == call.type ? nullptr : ops::unhooked_maker_of<FusedLayer>(call.x);
  Relay* relay = maker ? ops::Kept<Pending>::in(maker).relay.get() : nullptr;
  return relay && relay->type == call.type ? relay : nullptr;
}

}  // namespace

Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, LayerDestinations destinations) {
  Pending pending{std::move(layer), std::move(destinations), call};
  return FusedLayer::apply(call.x, ops::present(call.bias), at::TensorList(differentiated), pending);
}

}  // namespace engine
