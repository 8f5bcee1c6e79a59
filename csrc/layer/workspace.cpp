#include "layer/workspace.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <map>
#include <mutex>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

namespace engine {
namespace {

constexpr int64_t kAlignment = 512;  // that of torch's GPU allocator, so that no kernel choice depends on the source

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;  // it sees an overrun only of a buffer that is an allocation of its own
#else
constexpr bool kSanitized = false;
#endif

std::mutex mutex;
std::map<std::pair<at::DeviceIndex, c10::StreamId>, std::weak_ptr<Workspace>> workspaces;

bool is_capturing([[maybe_unused]] at::Device device) {
#ifdef WITH_CUDA
  if (device.is_cuda()) return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
#endif
  return false;
}

}  // namespace

std::shared_ptr<Workspace> Workspace::current(at::Device device) {
  const c10::StreamId stream = ops::current_stream(device);
  const std::lock_guard lock(mutex);
  std::weak_ptr<Workspace>& entry = workspaces[{device.is_cpu() ? -1 : device.index(), stream}];
  std::shared_ptr<Workspace> workspace = entry.lock();
  if (!workspace) entry = workspace = std::make_shared<Workspace>(device);
  return workspace;
}

void Workspace::release_all() {
  const std::lock_guard lock(mutex);
  for (const auto& [place, entry] : workspaces) {
    const std::shared_ptr<Workspace> workspace = entry.lock();
    if (!workspace || workspace->taken_.exchange(true)) continue;
    workspace->buffer_.reset();
    workspace->taken_ = false;
  }
}

void Workspace::reserve(int64_t wanted) noexcept {
  if (wanted <= bytes()) return;
  buffer_.reset();
  try {
    buffer_ = at::empty({wanted}, at::TensorOptions(device_).dtype(at::kByte));
  } catch (const std::exception&) {
    // Without room for it, calls allocate their buffers one by one, and report it if those do not fit either.
  }
}

Workspace::Lease::Lease(Workspace* workspace, at::Device device, int64_t least_bytes)
    : workspace_(workspace && !is_capturing(device) && !workspace->taken_.exchange(true) ? workspace : nullptr),
      device_(device) {
  if (workspace_) workspace_->reserve(least_bytes);
}

Workspace::Lease::~Lease() {
  if (!workspace_) return;
  if (!std::uncaught_exceptions()) workspace_->reserve(highest_);
  workspace_->taken_ = false;
}

at::Tensor Workspace::Lease::take(at::IntArrayRef shape, at::ScalarType type) {
  const int64_t start = top_;
  top_ += round_up(c10::multiply_integers(shape) * c10::elementSize(type), kAlignment);
  highest_ = std::max(highest_, top_);
  if (kSanitized || !workspace_ || top_ == start || top_ > workspace_->bytes()) {
    return ops::Context{device_}.temporary(shape, type);
  }
  return ops::part_of(workspace_->buffer_, start, shape, type);
}

}  // namespace engine
