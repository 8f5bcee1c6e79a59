#include "cuda/sm90/attention_work.cuh"

namespace engine::sm90 {
namespace {

constexpr int kThreads = 256, kClasses = 32;

// Block 0 sorts the sequences into classes of length; the others clear memory.
__global__ void __launch_bounds__(kThreads) attention_plan(Work work, int most_runs, Zeroed first, Zeroed second) {
  if (blockIdx.x > 0) {
    for (const Zeroed& memory : {first, second}) {
      for (int64_t i = (blockIdx.x - 1) * kThreads + threadIdx.x; i < memory.bytes / 16;
           i += (gridDim.x - 1) * kThreads) {
        static_cast<uint4*>(memory.data)[i] = {};
      }
    }
    return;
  }
  __shared__ int places[kClasses];
  const int class_width = (work.sequences.max_length + kClasses - 1) / kClasses;
  const auto runs_of = [&](kernels::Span span) { return (span.length + work.run_length - 1) / work.run_length; };
  const auto take_places = [&](kernels::Span span) {
    const int runs = runs_of(span);
    return runs ? atomicAdd(&places[(work.sequences.max_length - span.length) / class_width], runs) : 0;
  };
  if (threadIdx.x < kClasses) places[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < work.sequences.count; i += kThreads) take_places(work.sequences[i]);
  __syncthreads();
  if (threadIdx.x < kClasses) {
    const int own = places[threadIdx.x];
    int through = own;
    for (int distance = 1; distance < kClasses; distance *= 2) {
      const int before = __shfl_up_sync(cuda::kWholeWarp, through, distance);
      if (threadIdx.x >= distance) through += before;
    }
    places[threadIdx.x] = through - own;
    // Only offsets that overlap give more runs than there is room for.
    if (threadIdx.x == kClasses - 1)
      work.plan->taken[0] = work.plan->taken[1] = 0, work.plan->runs = min(through, most_runs);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < work.sequences.count; i += kThreads) {
    const kernels::Span span = work.sequences[i];
    int place = take_places(span);
    for (int run = runs_of(span) - 1; run >= 0 && place < most_runs; --run) {
      work.plan->list[place++] = {i, span.first, span.length, run * work.run_length};
    }
  }
}

}  // namespace

void make_plan(const Work& work, Zeroed first, Zeroed second, const Gpu& gpu) {
  const int clearing = std::min<int64_t>(ceil_div(first.bytes + second.bytes, 64 * kThreads), gpu.multiprocessors);
  attention_plan<<<1 + clearing, kThreads, 0, gpu.stream>>>(work, work.most_runs(), first, second);
  cuda::check_launch("attention_plan");
}

}  // namespace engine::sm90
