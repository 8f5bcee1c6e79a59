#include "cuda/fp8_weights.cuh"
#include "kernels/optimizer.h"
#include "kernels/rules/passes.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kThreads = kPartThreads;

// Neighbouring elements that move in one access. Four, not a Pack's eight, so that a warp's fp32 accesses have no gaps.
template <class T, int width>
struct alignas(sizeof(T) * width) Group {
  T at[width];
};

template <int width>
struct Position {
  static constexpr int kWidth = width;
  int64_t index;

  template <class T>
  __device__ Group<T, width>& in(T* values) const {
    return *reinterpret_cast<Group<T, width>*>(values + index);
  }
};

// Calls `body(position)` for this thread's share of the chunk: by fours where the slot allows it.
template <class Body>
__device__ __forceinline__ void walk(const Chunk& chunk, const Slot& slot, const Body& body) {
  const int count = chunk.end - chunk.begin, grouped = slot.aligned ? count / 4 * 4 : 0;
#pragma unroll 4
  for (int i = threadIdx.x * 4; i < grouped; i += kThreads * 4) body(Position<4>{chunk.begin + i});
#pragma unroll 1
  for (int i = grouped + threadIdx.x; i < count; i += kThreads) body(Position<1>{chunk.begin + i});
}

template <class Half, int width>
__device__ __forceinline__ void store_rounded(void* copy, Position<width> position,
                                              const Group<float, width>& weights) {
  Group<Half, width> rounded;
#pragma unroll
  for (int i = 0; i < width; ++i) rounded.at[i] = Half(weights.at[i]);
  position.in(static_cast<Half*>(copy)) = rounded;
}

template <int width>
__device__ __forceinline__ void store_copy(void* copy, Type type, Position<width> position,
                                           const Group<float, width>& weights) {
  type == Type::fp16 ? store_rounded<fp16>(copy, position, weights) : store_rounded<bf16>(copy, position, weights);
}

// From the copy that the block has just written, which is in the cache, and aligned whatever the rest of the slot is.
__device__ __forceinline__ void store_fp8_copy(const SlotTable& table, const Chunk& chunk, const Slot& slot) {
  if (!slot.fp8_bytes) return;
  __syncthreads();
  const Fp8Extent extent =
      round_part({slot.copy, table.copy_type}, chunk.begin, chunk.end, slot.fp8_bytes, slot.fp8_range->scale);
  if (threadIdx.x == 0) slot.fp8_parts[chunk.begin / kChunk] = extent;
}

template <int width>
__device__ __forceinline__ void clear(float* gradient, Position<width> position) {
  Group<float, width> cleared;
#pragma unroll
  for (int i = 0; i < width; ++i) cleared.at[i] = kNoGradient;
  position.in(gradient) = cleared;
}

// Thread 0 gets the result.
template <class Real>
__device__ __forceinline__ SumPair block_sums(Real first, Real second) {
  __shared__ Real of_warp[2][kThreads / 32];
  first = warp_sum(first), second = warp_sum(second);
  if (threadIdx.x % 32 == 0) of_warp[0][threadIdx.x / 32] = first, of_warp[1][threadIdx.x / 32] = second;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) first += of_warp[0][warp], second += of_warp[1][warp];
  }
  return {first, second};
}

__global__ void __launch_bounds__(kThreads) round_copies(SlotTable table) {
  const Chunk chunk = table.chunk(blockIdx.x);
  const Slot slot = table.slots[chunk.slot];
  if (slot.weight && slot.copy) {
    walk(chunk, slot, [&](auto position) {
      const auto weights = position.in(slot.weight);
      store_copy(slot.copy, table.copy_type, position, weights);
    });
  }
  store_fp8_copy(table, chunk, slot);
}

__global__ void __launch_bounds__(kThreads) measure_gradients(const __grid_constant__ Update args) {
  const Chunk chunk = args.table.chunk(blockIdx.x);
  const Slot slot = args.table.slots[chunk.slot];
  if (!slot.gradient) return;
  float squares = 0;
  uint32_t written = 0;
  walk(chunk, slot, [&](auto position) {
    const auto gradients = position.in(slot.gradient);
#pragma unroll
    for (float gradient : gradients.at) squares += gradient * gradient, written |= differs_from_no_gradient(gradient);
  });
  const SumPair sums = block_sums(squares, float(written != 0));
  if (threadIdx.x == 0) args.chunk_sums[blockIdx.x] = sums;
}

__global__ void __launch_bounds__(kThreads) sum_slots(const __grid_constant__ Update args) {
  const Slot slot = args.table.slots[blockIdx.x];
  const SumPair* of_chunk = args.chunk_sums + slot.first_chunk;
  const int64_t chunks = slot.gradient ? ceil_div(slot.size, kChunk) : 0;
  double first = 0, second = 0;
#pragma unroll 4
  for (int64_t c = threadIdx.x; c < chunks; c += kThreads) first += of_chunk[c].first, second += of_chunk[c].second;
  const SumPair sums = block_sums(first, second);
  if (threadIdx.x == 0) args.steps[blockIdx.x].sums = sums;
}

__global__ void __launch_bounds__(kThreads) decide_step(const __grid_constant__ Update args) {
  double squares = 0;
  for (int64_t slot = threadIdx.x; slot < args.table.slot_count; slot += kThreads)
    squares += args.steps[slot].sums.first;
  squares = block_sums(squares, 0.).first;
  if (threadIdx.x == 0) args.decide(squares);
  __syncthreads();
  for (int64_t slot = threadIdx.x; slot < args.table.slot_count; slot += kThreads) args.prepare(slot);
}

template <class Pass>
__global__ void __launch_bounds__(kThreads) apply_pass(const __grid_constant__ Update args) {
  constexpr unsigned reads = Pass::kReads, writes = Pass::kWrites;
  // Backwards where the pass before went forwards: its last chunks are still in the L2 cache.
  const int64_t index = reads & kGradient ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Chunk chunk = args.table.chunk(index);
  const Slot slot = args.table.slots[chunk.slot];
  if (slot.rule != Pass::kRule || !slot.gradient) return;
  if (!args.steps[chunk.slot].updates) {
    if (reads & kGradient) walk(chunk, slot, [&](auto position) { clear(slot.gradient, position); });
    return;
  }
  const Pass pass(args, chunk.slot);
  float first = 0, second = 0;
  walk(chunk, slot, [&](auto position) {
    constexpr int width = decltype(position)::kWidth;
    Group<float, width> weights{}, gradients{}, means{}, variances{};
    Group<uint16_t, width> directions{};
    if (reads & kWeight) weights = position.in(slot.weight);
    if (reads & kGradient) gradients = position.in(slot.gradient);
    if (reads & kMean) means = position.in(slot.mean);
    if (reads & kVariance) variances = position.in(slot.variance);
    if (reads & kDirection) directions = position.in(slot.direction);
#pragma unroll
    for (int i = 0; i < width; ++i) {
      Element e{weights.at[i], gradients.at[i], means.at[i], variances.at[i], directions.at[i], 0, 0};
      pass(e);
      weights.at[i] = e.weight, means.at[i] = e.mean, variances.at[i] = e.variance, directions.at[i] = e.direction;
      first += e.first * e.first, second += e.second * e.second;
    }
    if (writes & kMean) position.in(slot.mean) = means;
    if (writes & kVariance) position.in(slot.variance) = variances;
    if (writes & kDirection) position.in(slot.direction) = directions;
    if (reads & kGradient) clear(slot.gradient, position);
    if (writes & kWeight) position.in(slot.weight) = weights;
    if (writes & kWeight && slot.copy) store_copy(slot.copy, args.table.copy_type, position, weights);
  });
  if constexpr ((writes & kWeight) != 0) store_fp8_copy(args.table, chunk, slot);
  if constexpr ((writes & kSums) != 0) {
    const SumPair sums = block_sums(first, second);
    if (threadIdx.x == 0) args.chunk_sums[index] = sums;
  }
}

}  // namespace

void RoundCopies::on_cuda(const Gpu& gpu) const {
  round_copies<<<table.chunk_count, kThreads, 0, gpu.stream>>>(table);
  check_launch("round_copies");
}

void MeasureGradients::on_cuda(const Gpu& gpu) const {
  measure_gradients<<<update.table.chunk_count, kThreads, 0, gpu.stream>>>(update);
  sum_slots<<<update.table.slot_count, kThreads, 0, gpu.stream>>>(update);
  check_launch("measure_gradients");
}

void DecideStep::on_cuda(const Gpu& gpu) const {
  decide_step<<<1, kThreads, 0, gpu.stream>>>(update);
  check_launch("decide_step");
}

template <class Pass>
void ApplyPass<Pass>::on_cuda(const Gpu& gpu) const {
  apply_pass<Pass><<<update.table.chunk_count, kThreads, 0, gpu.stream>>>(update);
  if (Pass::kWrites & kSums) sum_slots<<<update.table.slot_count, kThreads, 0, gpu.stream>>>(update);
  check_launch("a pass of the optimizer");
}

#define INSTANTIATE(Pass) template void ApplyPass<Pass>::on_cuda(const Gpu&) const;
FOR_EACH_OPTIMIZER_PASS(INSTANTIATE)

}  // namespace engine::kernels
