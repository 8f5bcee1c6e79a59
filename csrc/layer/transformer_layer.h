// One encoder layer, for both back ends. It holds only what lasts; all that a backward reads comes from its forward.
#pragma once

#include <mutex>

#include "layer/call.h"
#include "layer/saved.h"
#include "layer/weight_gradients.h"
#include "layer/workspace.h"
#include "support/blas.h"

namespace engine {

struct ForwardResult {
  Tensor output;
  Saved saved;  // empty unless asked for
};

struct BackwardRequest {
  Tensor d_output;
  Tensor output;  // read only by a post-LN layer under normalize_invertible
  Saved saved;
  bool input_wanted;
  GradientRequest weights;
};

struct BackwardResult {
  Tensor d_x, d_bias;  // undefined unless wanted
  std::vector<Tensor> d_parameters;
};

class BertTransformerLayer {
 public:
  // A layer for compiled graphs has no workspace: they may run in a memory pool of their own, which must hold nothing
  // of ours between calls.
  BertTransformerLayer(const LayerConfig& config, bool has_workspace)
      : config_(config), layout_(parameter_layout(config)), has_workspace_(has_workspace) {}

  const LayerConfig& config() const { return config_; }

  ForwardResult forward(const Call& call, bool for_backward);
  BackwardResult backward(const Call& call, BackwardRequest request);

  // Which kernels the call takes, and why.
  std::string explain(const Call& call) const;

 private:
  struct Resources {
    std::shared_ptr<Workspace> workspace;
    std::shared_ptr<ops::Blas> blas;
  };
  class Pass;

  // Those of the device and its current stream, which the layer holds until it is called on others.
  Resources resources_on(at::Device device);

  const LayerConfig config_;
  const ParameterLayout layout_;
  const bool has_workspace_;
  std::mutex mutex_;
  Resources resources_;
};

}  // namespace engine
