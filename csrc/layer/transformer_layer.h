// One encoder layer, for both back ends. It holds only what lasts; all that a backward reads comes from its forward.
#pragma once

#include <mutex>

#include "layer/backward.h"
#include "layer/forward.h"

namespace engine {

class BertTransformerLayer {
 public:
  // A layer for compiled graphs has no workspace: they may run in a memory pool of their own, which must hold nothing
  // of ours between calls.
  BertTransformerLayer(const LayerConfig& config, bool has_workspace)
      : config_(config), layout_(parameter_layout(config)), has_workspace_(has_workspace) {}

  const LayerConfig& config() const { return config_; }

  ForwardResult forward(const Call& call, bool for_backward);
  BackwardResult backward(const Call& call, BackwardRequest& request);

  // The type of the `d_output_rounded` that the call's backward can use, if it can.
  std::optional<at::ScalarType> rounds_gradient_to(const Call& call) const;

  // Which kernels the call takes, and why.
  std::string explain(const Call& call) const;

 private:
  // The layer holds the resources of the call's device and stream until it is called on others.
  Pass::Setting setting_of(const Call& call);

  const LayerConfig config_;
  const ParameterLayout layout_;
  const bool has_workspace_;
  std::mutex mutex_;
  Resources resources_;
};

}  // namespace engine
