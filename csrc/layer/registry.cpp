#include "layer/registry.h"

namespace engine {

LayerRegistry& LayerRegistry::instance() {
  // Never destroyed: at exit, torch's allocators may be gone before a workspace would be.
  static auto* registry = new LayerRegistry;
  return *registry;
}

int64_t LayerRegistry::create(const LayerConfig& config, bool has_workspace) {
  const std::lock_guard lock(mutex_);
  const int64_t id = next_id_++;
  layers_[id].reset(new BertTransformerLayer(config, has_workspace), [this, id](BertTransformerLayer* layer) {
    delete layer;
    const std::lock_guard lock(mutex_);
    layers_.erase(id);
  });
  return id;
}

void LayerRegistry::destroy(int64_t id) {
  const auto layer = find(id);  // so that it is deleted outside the lock
  const std::lock_guard lock(mutex_);
  layers_[id].reset();
}

std::shared_ptr<BertTransformerLayer> LayerRegistry::find(int64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = layers_.find(id);
  TORCH_CHECK_VALUE(found != layers_.end() && found->second, "no layer has the id ", id);
  return found->second;
}

std::vector<int64_t> LayerRegistry::ids() const {
  const std::lock_guard lock(mutex_);
  std::vector<int64_t> ids;
  for (const auto& [id, layer] : layers_) ids.push_back(id);
  return ids;
}

}  // namespace engine
