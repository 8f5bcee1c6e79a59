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
  for (int i = threadIdx.x % kThreads * 4; i < grouped; i += kThreads * 4) body(Position<4>{chunk.begin + i});
#pragma unroll 1
  for (int i = grouped + threadIdx.x % kThreads; i < count; i += kThreads) body(Position<1>{chunk.begin + i});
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
__device__ __forceinline__ Group<float, width> no_gradients() {
  Group<float, width> none;
#pragma unroll
  for (int i = 0; i < width; ++i) none.at[i] = kNoGradient;
  return none;
}

// Most rows of an embedding table get no gradient in a step, and in a short run many never do. Leaving out the writes
// that change no bit saves a third of their traffic.
template <int width>
__device__ __forceinline__ void store_if_changed(Group<float, width>& into, const Group<float, width>& before,
                                                 const Group<float, width>& after) {
  uint32_t changes = 0;
#pragma unroll
  for (int i = 0; i < width; ++i) changes |= __float_as_uint(before.at[i]) ^ __float_as_uint(after.at[i]);
  if (changes) into = after;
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

// By kThreads threads, which must be the whole block for a pass with sums, or with `fp8`.
template <class Pass, bool fp8>
__device__ __forceinline__ void apply_to_chunk(const Update& args, int64_t index) {
  constexpr unsigned reads = Pass::kReads, writes = Pass::kWrites;
  const Chunk chunk = args.table.chunk(index);
  const Slot slot = args.table.slots[chunk.slot];
  if (slot.rule != Pass::kRule || !slot.gradient) return;
  const bool has_gradient = reads & kGradient && args.chunk_sums[index].second != 0;  // as `measure_gradients` found
  const bool clears = has_gradient && !(args.leaves_stale && slot.overwritten);
  if (!args.steps[chunk.slot].updates) {
    if (clears)
      walk(chunk, slot,
           [&](auto position) { position.in(slot.gradient) = no_gradients<decltype(position)::kWidth>(); });
    return;
  }
  const Pass pass(args, chunk.slot);
  float first = 0, second = 0;
  walk(chunk, slot, [&](auto position) {
    constexpr int width = decltype(position)::kWidth;
    Group<float, width> weights{}, gradients = no_gradients<width>(), means{}, variances{};
    Group<uint16_t, width> directions{};
    if (reads & kWeight) weights = position.in(slot.weight);
    if (has_gradient) gradients = position.in(slot.gradient);
    if (reads & kMean) means = position.in(slot.mean);
    if (reads & kVariance) variances = position.in(slot.variance);
    if (reads & kDirection) directions = position.in(slot.direction);
    const auto old_weights = weights, old_means = means, old_variances = variances;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      Element e{weights.at[i], gradients.at[i], means.at[i], variances.at[i], directions.at[i], 0, 0};
      pass(e);
      weights.at[i] = e.weight, means.at[i] = e.mean, variances.at[i] = e.variance, directions.at[i] = e.direction;
      first += e.first * e.first, second += e.second * e.second;
    }
    if (writes & kMean) store_if_changed(position.in(slot.mean), old_means, means);
    if (writes & kVariance) store_if_changed(position.in(slot.variance), old_variances, variances);
    if (writes & kDirection) position.in(slot.direction) = directions;
    if (clears) store_if_changed(position.in(slot.gradient), gradients, no_gradients<width>());
    if (writes & kWeight) store_if_changed(position.in(slot.weight), old_weights, weights);
    if (writes & kWeight && slot.copy) store_copy(slot.copy, args.table.copy_type, position, weights);
  });
  if constexpr (fp8 && (writes & kWeight) != 0) store_fp8_copy(args.table, chunk, slot);
  if constexpr ((writes & kSums) != 0) {
    const SumPair sums = block_sums(first, second);
    if (threadIdx.x == 0) args.chunk_sums[index] = sums;
  }
}

template <class Pass>
__global__ void __launch_bounds__(kThreads, 4) apply_pass(const __grid_constant__ Update args) {
  // Backwards where the pass before went forwards: its last chunks are still in the L2 cache.
  apply_to_chunk<Pass, true>(args, Pass::kReads & kGradient ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// A block of the most `teams` takes all of a multiprocessor's registers, so that no other kernel's block shares it.
constexpr int kMostTeams = 4;

__global__ void __launch_bounds__(kMostTeams* kThreads, 1) apply_adamw_to(const __grid_constant__ ApplyAdamWTo args) {
  const int teams = blockDim.x / kThreads, team = __shfl_sync(kWholeWarp, threadIdx.x / kThreads, 0);
  for (int index = args.first_chunk + blockIdx.x * teams + team; index < args.end_chunk; index += gridDim.x * teams) {
    apply_to_chunk<AdamW, false>(args.update, index);
  }
}

// One multiprocessor moves about 37 bytes in a cycle of its peak clock. At least half of them stay free.
int multiprocessors_to_fill_the_bus(const Gpu& gpu) {
  thread_local int known_for = -1, count;
  if (known_for == gpu.index) return count;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    return check(cudaDeviceGetAttribute(&value, which, gpu.index), "reading a GPU's properties"), double(value);
  };
  const double bytes_per_cycle = 2 * attribute(cudaDevAttrMemoryClockRate) *
                                 attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 / attribute(cudaDevAttrClockRate);
  const int most = std::max(gpu.multiprocessors / 2, 1), least = std::max(most / 4, 1);
  known_for = gpu.index;
  return count = bytes_per_cycle > 0 ? std::clamp<double>(bytes_per_cycle / 37, least, most) : most;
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

void ApplyAdamWTo::on_cuda(const Gpu& gpu) const {
  const int blocks = in_background ? multiprocessors_to_fill_the_bus(gpu) : end_chunk - first_chunk;
  apply_adamw_to<<<blocks, in_background ? kMostTeams * kThreads : kThreads, 0, gpu.stream>>>(*this);
  check_launch("a part of AdamW's pass");
}

#define INSTANTIATE(Pass) template void ApplyPass<Pass>::on_cuda(const Gpu&) const;
FOR_EACH_OPTIMIZER_PASS(INSTANTIATE)

}  // namespace engine::kernels
