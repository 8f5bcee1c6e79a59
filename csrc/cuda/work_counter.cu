#include <map>
#include <mutex>

#include "cuda/work_counter.cuh"

namespace engine::cuda {
namespace {

// Launches that may run at the same time need different counters. So each stream has a set, and so has each capture of
// a stream, since graphs may be replayed on any stream.
constexpr int kSetSize = 4, kStreamSets = 1 << 12, kCaptureSets = 1 << 16;

__device__ unsigned counters[kStreamSets + kCaptureSets][kSetSize];

struct StreamState {
  unsigned* first_counter;  // of its device
  int own_set, capture_set = 0;
  unsigned long long capture = 0;
  unsigned launches = 0, captured_launches = 0;
};

std::mutex mutex;
std::map<std::pair<int, cudaStream_t>, StreamState> streams;
unsigned captures = 0;

StreamState& state_of(const Gpu& gpu) {
  const auto found = streams.find({gpu.index, gpu.stream});
  if (found != streams.end()) return found->second;
  void* address;
  check(cudaGetSymbolAddress(&address, counters), "finding the work counters");
  const StreamState state{static_cast<unsigned*>(address), int(streams.size() % kStreamSets)};
  return streams.emplace(std::pair{gpu.index, gpu.stream}, state).first->second;
}

}  // namespace

WorkCounter::WorkCounter(const Gpu& gpu) {
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  check(cudaStreamGetCaptureInfo(gpu.stream, &status, &capture), "asking whether a stream is captured");
  const bool capturing = status == cudaStreamCaptureStatusActive;
  const std::lock_guard lock(mutex);
  StreamState& state = state_of(gpu);
  if (capturing && (capture != state.capture || !state.capture_set)) {
    state.capture = capture, state.capture_set = kStreamSets + captures++ % kCaptureSets;
  }
  const unsigned turn = capturing ? state.captured_launches++ : state.launches++;
  count_ = state.first_counter + (capturing ? state.capture_set : state.own_set) * kSetSize + turn % kSetSize;
}

}  // namespace engine::cuda
