#include "layer/transformer_layer.h"

namespace engine {

Pass::Setting BertTransformerLayer::setting_of(const Call& call) {
  ops::Batch batch = call.checked_batch(config_);
  const at::Device device = call.x.device();
  const std::lock_guard lock(mutex_);
  resources_ = {has_workspace_ ? Workspace::current(device) : nullptr, ops::blas_of(device)};
  return {config_, layout_, call, std::move(batch), resources_};
}

ForwardResult BertTransformerLayer::forward(const Call& call, bool for_backward) {
  return run_forward(setting_of(call), for_backward);
}

BackwardResult BertTransformerLayer::backward(const Call& call, BackwardRequest& request) {
  const Tensor& given = request.d_output;
  at::DimVector shape(call.x.sizes());
  if (call.rows.defined()) shape[0] = call.rows.numel();
  TORCH_CHECK_VALUE(given.sizes() == at::IntArrayRef(shape) && given.options().type_equal(call.x.options()),
                    "the output's gradient must be ", call.x.toString(), " ", at::IntArrayRef(shape), "; got ",
                    given.toString(), " ", given.sizes());
  return Backward(setting_of(call), request).run();
}

std::optional<at::ScalarType> BertTransformerLayer::rounds_gradient_to(const Call& call) const {
  const bool drops = call.dropout_key.defined() && config_.hidden_dropout_ratio > 0;
  const bool only_rounds = call.x.scalar_type() != call.type && !drops &&
                           !call.parameters.parts.at(row_of(layout_, kOutput, Parameter::Role::bias));
  return only_rounds ? std::optional(call.type) : std::nullopt;
}

std::string BertTransformerLayer::explain(const Call& call) const {
  call.checked_batch(config_);
  const at::Device device = call.x.device();
  const std::string feed_forward =
      call.fp8 ? "in FP8"
      : call.parameters.joined_rank(kIntermediate)
          ? "GEMMs and one pass, since an adapter comes before the activation"
          : ops::explain_linear_activation(device, call.type, config_.hidden_size, config_.pre_activation_size(),
                                           config_.activation);
  return c10::str("compute: ", ops::name_of(call.type), " on ", device,
                  call.x.scalar_type() == call.type ? "" : ", with an fp32 residual",
                  call.fp8 ? ", with FP8 products" : "", "\nattention: ", call.choose_attention(config_).description,
                  "\nfeed-forward: ", feed_forward);
}

}  // namespace engine
