#include "support/side_stream.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>
#endif

namespace engine::ops {

#ifdef WITH_CUDA
namespace {

// Each of torch's streams has a side stream of its own, and not one from torch's pool, which a capture on another
// thread might hold. They last as long as the process.
struct StreamPair {
  cudaStream_t main, side;
  cudaEvent_t event;

  void order(cudaStream_t first, cudaStream_t second) const {
    C10_CUDA_CHECK(cudaEventRecord(event, first));
    C10_CUDA_CHECK(cudaStreamWaitEvent(second, event));
  }
};

std::mutex mutex;  // also keeps two threads on one stream from sharing its event
std::map<std::pair<c10::DeviceIndex, cudaStream_t>, StreamPair> pairs;

const StreamPair& current_pair(c10::DeviceIndex device) {
  const cudaStream_t main = c10::cuda::getCurrentCUDAStream(device).stream();
  if (const auto found = pairs.find({device, main}); found != pairs.end()) return found->second;
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  StreamPair pair{main};
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&pair.side, cudaStreamNonBlocking));
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&pair.event, cudaEventDisableTiming));
  return pairs[{device, main}] = pair;
}

}  // namespace
#endif

bool is_capturing([[maybe_unused]] c10::Device device) {
#ifdef WITH_CUDA
  if (device.is_cuda()) return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
#endif
  return false;
}

std::optional<c10::Stream> SideStream::fork() {
#ifdef WITH_CUDA
  if (device_.is_cuda()) {
    const std::lock_guard lock(mutex);
    const StreamPair& pair = current_pair(device_.index());
    pair.order(pair.main, pair.side);
    forked_ = true;
    return c10::cuda::getStreamFromExternal(pair.side, device_.index()).unwrap();
  }
#endif
  return std::nullopt;
}

void SideStream::join() {
  if (!std::exchange(forked_, false)) return;
#ifdef WITH_CUDA
  const std::lock_guard lock(mutex);
  const StreamPair& pair = current_pair(device_.index());
  pair.order(pair.side, pair.main);
#endif
}

SideStream::~SideStream() {
  try {
    join();
  } catch (const c10::Error&) {
    // Only an earlier error gets here with work pending, and that one is being reported.
  }
}

void side_by_side(c10::Device device, c10::ArrayRef<std::function<void()>> works) {
  if (works.empty()) return;
  const c10::DeviceGuard guard(device);
  SideStream side(device);
  if (works.size() > 1) side.run([&] { side_by_side(device, works.slice(1)); });
  works.front()();
  side.join();
}

}  // namespace engine::ops
