// Owns the layers, and hands Python integer ids for them.
#pragma once

#include <map>

#include "layer/transformer_layer.h"

namespace engine {

class LayerRegistry {
 public:
  static LayerRegistry& instance();

  // Ids are never reused.
  int64_t create(const LayerConfig& config, bool has_workspace);

  // A running call, or a pending backward, keeps the layer alive and among `ids` until it is done.
  void destroy(int64_t id);
  std::shared_ptr<BertTransformerLayer> find(int64_t id) const;

  std::vector<int64_t> ids() const;

 private:
  mutable std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<BertTransformerLayer>> layers_;
  int64_t next_id_ = 0;
};

}  // namespace engine
