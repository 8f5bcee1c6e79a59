#include "layer/autograd.h"

#include "autograd/first_order.h"

namespace engine {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What backward needs besides tensors.
struct Pending : torch::CustomClassHolder {
  std::shared_ptr<BertTransformerLayer> layer;
  Destinations destinations;
  size_t parameters;
  int64_t max_seqlen;
  bool causal, bias_is_learned;
};

// The places in the list of saved tensors. The layer's own follow the parameters.
enum { kInput, kBias, kOffsets, kKey, kOutput, kParameters };

std::optional<Tensor> present(const Tensor& tensor) { return tensor.defined() ? std::optional(tensor) : std::nullopt; }

// The rows of `whole` in `count` equal parts, of which this is number `index`.
Tensor share_of(const Tensor& whole, int index, int count) {
  if (!whole.defined() || count == 1) return whole;
  at::DimVector shape(whole.sizes());
  shape[0] /= count;
  return ops::part_of(whole, whole.nbytes() / count * index, shape, whole.scalar_type());
}

struct FusedLayer : torch::autograd::Function<FusedLayer> {
  static Tensor forward(AutogradContext* context, const Tensor&, const std::optional<Tensor>&, at::TensorList,
                        const Call& call, const c10::intrusive_ptr<Pending>& pending) {
    auto [output, own] = pending->layer->forward(call, true);
    const LayerConfig& config = pending->layer->config();
    const Tensor none;
    variable_list saved{call.x, call.bias.value_or(none), call.cu_seqlens.value_or(none),
                        call.dropout_key.value_or(none),
                        config.normalize_invertible && !config.pre_layer_norm ? output : none};
    saved.insert(saved.end(), call.parameters.begin(), call.parameters.end());
    for (const std::optional<Tensor>& tensor : own.flatten()) saved.push_back(tensor.value_or(none));
    context->save_for_backward(std::move(saved));
    context->saved_data["pending"] = at::IValue::make_capsule(pending);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& d_output) {
    const Pending& pending = static_cast<const Pending&>(*context->saved_data["pending"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const auto own = saved.begin() + kParameters + pending.parameters;
    const Call call{saved[kInput],         {saved.begin() + kParameters, own},
                    present(saved[kBias]), present(saved[kOffsets]),
                    present(saved[kKey]),  pending.max_seqlen,
                    pending.causal,        pending.bias_is_learned};

    // The first two gradients are cut in three for a model that keeps Q, K and V apart.
    const auto parts = [&](size_t weight) { return weight < 2 && pending.parameters > Weights::kCount ? 3 : 1; };
    std::vector<bool> wanted(Weights::kCount);
    for (size_t weight = 0, edge = call.bias ? 2 : 1; weight < Weights::kCount; ++weight) {
      for (int part = 0; part < parts(weight); ++part)
        wanted[weight] = context->needs_input_grad(edge++) || wanted[weight];
    }
    BackwardResult result = pending.layer->backward(
        call, {d_output[0], saved[kOutput], Saved::from({own, saved.end()}), context->needs_input_grad(0), wanted,
               pending.destinations ? pending.destinations() : OptionalTensors(Weights::kCount), true});

    variable_list gradients{result.d_x, result.d_bias};
    const OptionalTensors d_weights = result.weights.returned();
    for (size_t weight = 0; weight < Weights::kCount; ++weight) {
      const Tensor whole = d_weights[weight].value_or(Tensor());
      for (int part = 0; part < parts(weight); ++part) gradients.push_back(share_of(whole, part, parts(weight)));
    }
    ops::FirstOrderOnly::mark(gradients, saved, d_output[0]);
    gradients.resize(gradients.size() + 2);  // for `call` and `pending`
    return gradients;
  }
};

}  // namespace

Tensor differentiable_layer(std::shared_ptr<BertTransformerLayer> layer, const Call& call,
                            const std::vector<Tensor>& differentiated, Destinations destinations) {
  const auto pending = c10::make_intrusive<Pending>();
  pending->layer = std::move(layer), pending->destinations = std::move(destinations);
  pending->parameters = call.parameters.size(), pending->max_seqlen = call.max_seqlen;
  pending->causal = call.causal, pending->bias_is_learned = call.bias_is_learned;
  return FusedLayer::apply(call.x, call.bias, at::TensorList(differentiated), call, pending);
}

}  // namespace engine
