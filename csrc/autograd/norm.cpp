#include "autograd/norm.h"

#include <c10/core/DeviceGuard.h>

#include "ops/norm.h"
#include "support/dropout.h"
#include "torch_private.h"

namespace engine::ops {
namespace {

struct Input {
  explicit Input(const Tensor& x) : on_device(x.device()), context{x.device()} {
    check_device(x.device());
    check_plain(x, "the input");
    TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) > 0, "the input must be [..., columns]; got ", x.sizes());
    matrix = dense(x).view({-1, x.size(-1)});
  }

  const c10::DeviceGuard on_device;
  const Opaque opaque;
  const Context context;
  Tensor matrix;
};

}  // namespace

Tensor standalone_dropout(const Tensor& x, double rate, const Tensor& key) {
  const Input in(x);
  const Dropout dropout = dropout_at(DropoutSite::embedding, rate, key, x.device());
  return dropout_add_norm(in.matrix, {}, {}, dropout, true, in.context).sum.view(x.sizes());
}

std::tuple<Tensor, Tensor> standalone_norm(const Tensor& x, const Tensor& scale, const Tensor& shift, double epsilon) {
  const Input in(x);
  const Normed normed = layer_norm(in.matrix, {dense(scale), dense(shift), epsilon}, in.context);
  return {normed.output.view(x.sizes()), normed.statistics};
}

Tensor standalone_norm_gradient(const Tensor& d_output, const Tensor& x, const Tensor& statistics, const Tensor& scale,
                                const Tensor& shift, const std::optional<Tensor>& d_scale,
                                const std::optional<Tensor>& d_shift) {
  const Input in(x);
  const NormGradients gradients{{d_scale.value_or(Tensor()), true}, {d_shift.value_or(Tensor()), true}, {}};
  return dropout_add_norm_gradient(dense(d_output).view(in.matrix.sizes()), {}, {in.matrix, {}, dense(statistics)},
                                   {dense(scale), dense(shift)}, {}, gradients, in.context)
      .d_residual.view(x.sizes());
}

}  // namespace engine::ops
