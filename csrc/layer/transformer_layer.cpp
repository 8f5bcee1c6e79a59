//   post-LN:  h = norm(x + drop(attend(x)))        y = norm(h + drop(feed(h)))
//   pre-LN:   h = x + drop(attend(norm(x)))        y = h + drop(feed(norm(h)))
// In both, one fused op joins the attention block to the feed-forward block: dropout, residual sum and norm.
#include "layer/transformer_layer.h"

#include <c10/core/DeviceGuard.h>

#include "layer/weight_products.h"
#include "ops/column_sums.h"
#include "support/dropout.h"
#include "torch_private.h"

namespace engine {

using Scope = Workspace::Lease::Scope;

// What forward and backward both set up from a call.
class BertTransformerLayer::Pass {
 public:
  Pass(BertTransformerLayer& layer, const Call& call)
      : config(layer.config_),
        batch(call.checked_batch(config)),
        on_device(call.x.device()),
        resources(layer.resources_on(call.x.device())),
        lease(resources.workspace.get(), call.x.device(), expected_bytes(call.x.element_size())),
        fresh{call.x.device(), config.test_gemm, nullptr, resources.blas.get(), &sums},
        scratch{fresh.device, fresh.time_gemms, &lease, fresh.blas, &sums},
        weights(Weights::from(call.parameters, layer.layout_, config, call.x.scalar_type(), scratch)),
        x(matrix(call.x)),
        weight_products(x, scratch),
        attention{config.heads, batch, dropout(call, ops::DropoutSite::attention, config.attn_dropout_ratio),
                  call.choose_attention(config).path},
        attention_output_dropout(dropout(call, ops::DropoutSite::attention_output, config.attention_output_dropout)),
        output_dropout(dropout(call, ops::DropoutSite::output, config.hidden_dropout_ratio)),
        keep(config.recomputes_activation() ? ops::Keep::pre_activation : ops::Keep::fastest) {}

  Tensor matrix(const Tensor& tensor) const {
    return tensor.dim() == 2 ? ops::dense(tensor) : ops::dense(tensor).view({-1, config.hidden_size});
  }

  // The two halves of backward. The first gives the gradient of the norm between the blocks.
  Tensor feed_forward_gradient(const Tensor& d_output, const Saved& saved, const WeightGradients& d);
  void attention_gradient(Tensor d_middle, const Tensor& d_output, BackwardRequest& request, bool bias_wanted,
                          const WeightGradients& d, BackwardResult& result);

  const LayerConfig& config;
  const ops::Batch batch;
  const c10::DeviceGuard on_device;
  const ops::Opaque opaque;
  const Resources resources;
  Workspace::Lease lease;
  ops::PendingSums sums;
  const ops::Context fresh, scratch;  // for results that outlive their block, and for those that do not
  const Weights weights;
  const Tensor x;
  ops::WeightProducts weight_products;
  const ops::Attention attention;
  const Dropout attention_output_dropout, output_dropout;
  const ops::Keep keep;

 private:
  static Dropout dropout(const Call& call, ops::DropoutSite site, double rate) {
    return ops::dropout_at(site, rate, call.dropout_key, call.x.device());
  }

  // What the larger block of backward takes.
  int64_t expected_bytes(int64_t element_size) const {
    const int64_t recomputed = config.recomputes_activation() ? config.intermediate_size : 0;
    const int64_t feed_forward = 2 * config.hidden_size + config.pre_activation_size() + recomputed;
    return config.expected_tokens * element_size * std::max(feed_forward, 6 * config.hidden_size);
  }
};

BertTransformerLayer::Resources BertTransformerLayer::resources_on(at::Device device) {
  const std::lock_guard lock(mutex_);
  return resources_ = {has_workspace_ ? Workspace::current(device) : nullptr, ops::blas_of(device)};
}

ForwardResult BertTransformerLayer::forward(const Call& call, bool for_backward) {
  Pass pass(*this, call);
  const Weights& weights = pass.weights;
  const ops::Context &fresh = pass.fresh, &scratch = pass.scratch, &kept = for_backward ? fresh : scratch;
  const bool pre = config_.pre_layer_norm, keep_sums = for_backward && !config_.normalize_invertible;
  const bool keep_activation = for_backward && !config_.recomputes_activation();
  Saved saved;
  {
    const Scope attention_block(pass.lease);
    if (pre) saved.outer_norm = ops::layer_norm(pass.x, weights.outer_norm, pass.x.scalar_type(), kept);
    saved.qkv = ops::linear(pre ? saved.outer_norm.output : pass.x, weights.qkv, kept);
    saved.attended = ops::attention(saved.qkv, pass.attention, kept);
    const Tensor projected = ops::linear(saved.attended.output, weights.attention_output, scratch);
    saved.attention_norm = ops::dropout_add_norm(projected, pass.x, weights.attention_norm,
                                                 pass.attention_output_dropout, pre || keep_sums, fresh);
  }
  const ops::Normed& middle = saved.attention_norm;
  saved.activated =
      ops::linear_activation(middle.output, weights.intermediate, config_.activation,
                             for_backward ? pass.keep : ops::Keep::nothing, keep_activation ? fresh : scratch, fresh);
  const Tensor fed = ops::linear(saved.activated.output, weights.output, scratch);
  Tensor output;
  if (pre) {
    output = ops::dropout_add_norm(fed, middle.sum, {}, pass.output_dropout, true, fresh).sum;
  } else {
    saved.outer_norm =
        ops::dropout_add_norm(fed, middle.output, weights.outer_norm, pass.output_dropout, keep_sums, fresh);
    output = saved.outer_norm.output;
  }

  (pre ? saved.outer_norm.sum : saved.outer_norm.output).reset();
  if (!keep_sums) saved.outer_norm.output.reset(), saved.attention_norm.sum.reset();
  if (!keep_activation) saved.activated.output.reset();
  return {output.view(call.x.sizes()), for_backward ? saved : Saved{}};
}

Tensor BertTransformerLayer::Pass::feed_forward_gradient(const Tensor& d_output, const Saved& saved,
                                                         const WeightGradients& d) {
  std::optional<Scope> block;
  if (!weight_products.waits()) block.emplace(lease);
  const bool pre = config.pre_layer_norm, recompute = config.recomputes_activation() && d[kOutput].weight;
  const auto [d_residual, d_fed] =
      pre ? ops::SumGradients{{},
                              ops::dropout_add_gradient(d_output, x.scalar_type(), output_dropout, d[kOutput].bias,
                                                        scratch)}
          : ops::dropout_add_norm_gradient(d_output, {}, saved.outer_norm, weights.outer_norm, output_dropout,
                                           {d[kOuterNorm].weight, d[kOuterNorm].bias, d[kOutput].bias}, scratch);
  const auto [d_wide, recomputed] =
      ops::linear_activation_gradient(d_fed, weights.output.weight, saved.activated.kept, config.activation, keep,
                                      recompute, d[kIntermediate].bias, scratch);
  weight_products.add(d_fed, recompute ? recomputed : saved.activated.output, d[kOutput].weight);
  weight_products.add(d_wide, saved.attention_norm.output, d[kIntermediate].weight);
  return ops::linear_input_gradient(d_wide, weights.intermediate.weight, pre ? Tensor() : d_residual, fresh);
}

void BertTransformerLayer::Pass::attention_gradient(Tensor d_middle, const Tensor& d_output, BackwardRequest& request,
                                                    bool bias_wanted, const WeightGradients& d,
                                                    BackwardResult& result) {
  const bool pre = config.pre_layer_norm;
  Saved& saved = request.saved;
  const auto [d_residual, d_projected] = ops::dropout_add_norm_gradient(
      d_middle, pre ? d_output : Tensor(), saved.attention_norm, weights.attention_norm, attention_output_dropout,
      {d[kAttentionNorm].weight, d[kAttentionNorm].bias, d[kAttentionOutput].bias}, scratch);
  d_middle.reset();
  weight_products.add(d_projected, saved.attended.output, d[kAttentionOutput].weight);
  const bool below_qkv = request.input_wanted || (pre && (d[kOuterNorm].weight || d[kOuterNorm].bias));
  if (!below_qkv && !d[kQkv].weight && !d[kQkv].bias && !bias_wanted) return;

  const Tensor d_attended = ops::linear_input_gradient(d_projected, weights.attention_output.weight, {}, scratch);
  const auto [d_qkv, d_bias] =
      ops::attention_gradient(d_attended, saved.qkv, saved.attended, attention, bias_wanted, d[kQkv].bias, scratch);
  result.d_bias = d_bias;
  if (pre && config.normalize_invertible)
    saved.outer_norm = ops::layer_norm(x, weights.outer_norm, x.scalar_type(), scratch);
  weight_products.add(d_qkv, pre ? saved.outer_norm.output : x, d[kQkv].weight);
  if (!below_qkv) return;

  result.d_x =
      ops::linear_input_gradient(d_qkv, weights.qkv.weight, pre ? Tensor() : d_residual, pre ? scratch : fresh);
  if (!pre) return;
  const ops::NormGradients d_norm{d[kOuterNorm].weight, d[kOuterNorm].bias, {}};
  result.d_x =
      ops::dropout_add_norm_gradient(result.d_x, d_residual, saved.outer_norm, weights.outer_norm, {}, d_norm, fresh)
          .d_residual;
}

BackwardResult BertTransformerLayer::backward(const Call& call, BackwardRequest request) {
  Pass pass(*this, call);
  const Tensor& given = request.d_output;
  TORCH_CHECK_VALUE(given.sizes() == call.x.sizes() && given.options().type_equal(call.x.options()),
                    "the output's gradient must be ", call.x.toString(), " ", call.x.sizes(), "; got ",
                    given.toString(), " ", given.sizes());
  const Tensor d_output = pass.matrix(given);
  if (config_.pre_layer_norm) {
    request.saved.outer_norm.sum = pass.x;
  } else if (config_.normalize_invertible) {
    request.saved.outer_norm.output = pass.matrix(request.output);
  }

  BackwardResult result;
  WeightGradients d(call.parameters, layout_, request.weights, call.x.scalar_type(), pass.fresh);
  Tensor d_middle = pass.feed_forward_gradient(d_output, request.saved, d);
  pass.attention_gradient(std::move(d_middle), d_output, request, call.bias_is_learned, d, result);
  pass.weight_products.finish();
  pass.sums.finish();
  result.d_parameters = d.finish();
  result.d_x = request.input_wanted ? result.d_x.view(call.x.sizes()) : Tensor();
  return result;
}

std::string BertTransformerLayer::explain(const Call& call) const {
  call.checked_batch(config_);
  const at::Device device = call.x.device();
  const at::ScalarType type = call.x.scalar_type();
  return c10::str("compute: ", ops::name_of(type), " on ", device,
                  "\nattention: ", call.choose_attention(config_).description, "\nfeed-forward: ",
                  ops::explain_linear_activation(device, type, config_.hidden_size, config_.pre_activation_size(),
                                                 config_.activation));
}

}  // namespace engine
