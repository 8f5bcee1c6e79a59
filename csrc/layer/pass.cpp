#include "layer/pass.h"

#include "ops/embedding.h"
#include "ops/fp8_linear.h"
#include "support/dropout.h"

namespace engine {
namespace {

using Site = ops::DropoutSite;

Dropout dropout_of(const Call& call, Site site, double rate) {
  return ops::dropout_at(site, rate, call.dropout_key, call.x.device(), call.rows);
}

// What the larger block of backward takes.
int64_t expected_bytes(const LayerConfig& config, at::ScalarType type) {
  const int64_t recomputed = config.recomputes_activation() ? config.intermediate_size : 0;
  const int64_t feed_forward = 2 * config.hidden_size + config.pre_activation_size() + recomputed;
  const int64_t attention = 2 * config.hidden_size + 4 * config.attention_shape().q_width();
  return config.expected_tokens * c10::elementSize(type) * std::max(feed_forward, attention);
}

bool fuses_in_fp8(const LayerConfig& config) {
  return is_gated(config.activation) || (!config.gelu_checkpoint && ops::bounds_closely(config.activation));
}

}  // namespace

Pass::Pass(const Setting& setting, bool reads_matrices)
    : config(setting.config),
      layout(setting.layout),
      call(setting.call),
      on_device(call.x.device()),
      resources(setting.resources),
      lease(resources.workspace.get(), call.x.device(), expected_bytes(config, call.type)),
      fresh{call.x.device(), config.test_gemm, nullptr, resources.blas.get(), &sums},
      scratch{fresh.device, fresh.time_gemms, &lease, fresh.blas, &sums},
      converter(scratch),
      weights(call, layout, config, converter, reads_matrices),
      adapters(call, layout, converter, scratch),
      x(matrix(call.x)),
      attention{config.attention_shape(),
                setting.batch,
                dropout_of(call, Site::attention, config.attn_dropout_ratio),
                call.choose_attention(config).path,
                config.rotary_theta.value_or(0),
                ops::dense(call.frequencies),
                weights[kQkNorm],
                config.layer_norm_eps,
                weights[kPositions],
                config.buckets()},
      attention_output_dropout(dropout_of(call, Site::attention_output, config.attention_output_dropout)),
      activation_dropout(dropout_of(call, Site::activation, config.activation_dropout)),
      output_dropout(dropout_of(call, Site::output, config.hidden_dropout_ratio)),
      fuses_activation_gradient(!activation_dropout.key && !adapters.are_on(kOutput) &&
                                (!call.fp8 || (!adapters.are_on(kIntermediate) && fuses_in_fp8(config)))),
      keep(fuses_activation_gradient && !config.recomputes_activation() && !adapters.are_on(kIntermediate)
               ? ops::Keep::fastest
               : ops::Keep::pre_activation) {
  converter.run();
}

Tensor Pass::matrix(const Tensor& tensor) const {
  return tensor.dim() == 2 ? ops::dense(tensor) : ops::dense(tensor).view({-1, config.hidden_size});
}

Tensor Pass::picked(const Tensor& all, const ops::Context& context) const {
  return call.rows.defined() ? ops::embedding({all}, {call.rows}, all.scalar_type(), context) : all;
}

Tensor Pass::spread(const Tensor& d_picked, const ops::Context& context) const {
  if (!call.rows.defined()) return d_picked;
  const Tensor d_all = context.take({x.size(0), d_picked.size(1)}, d_picked.scalar_type()).zero_();
  return ops::embedding_gradient(d_picked, {call.rows}, {d_all}, context), d_all;
}

Tensor Pass::rounded_input(const ops::Context& context) const {
  return x.scalar_type() == call.type ? x : context.take(x.sizes(), call.type).copy_(x);
}

}  // namespace engine
