// What forward and backward both set up from a call.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "layer/adapters.h"
#include "layer/call.h"
#include "layer/weights.h"
#include "layer/workspace.h"
#include "ops/column_sums.h"
#include "support/blas.h"

namespace engine {

// What a layer holds of one device and stream.
struct Resources {
  std::shared_ptr<Workspace> workspace;
  std::shared_ptr<ops::Blas> blas;
};

class Pass {
 public:
  struct Setting {
    const LayerConfig& config;
    const ParameterLayout& layout;
    const Call& call;
    ops::Batch batch;  // from the call's check
    Resources resources;
  };

  explicit Pass(const Setting& setting, bool reads_matrices = true);

 protected:
  using Scope = Workspace::Lease::Scope;

  Tensor matrix(const Tensor& tensor) const;

  // The call's `rows` of a matrix, if it has any, and the gradient of that.
  Tensor picked(const Tensor& all, const ops::Context& context) const;
  Tensor spread(const Tensor& d_picked, const ops::Context& context) const;

  // What the QKV projection reads where no norm comes before it: x in the compute type.
  Tensor rounded_input(const ops::Context& context) const;

  const LayerConfig& config;
  const ParameterLayout& layout;
  const Call& call;
  const c10::DeviceGuard on_device;
  const ops::Opaque opaque;
  const Resources resources;
  Workspace::Lease lease;
  ops::PendingSums sums;
  const ops::Context fresh, scratch;  // for results that outlive their block, and for those that do not
  ops::Converter converter;
  const Weights weights;
  const Adapters adapters;
  const Tensor x;
  const ops::Attention attention;
  const Dropout attention_output_dropout, activation_dropout, output_dropout;
  const bool fuses_activation_gradient;  // with the GEMM before it, where nothing comes between
  const ops::Keep keep;
};

}  // namespace engine
