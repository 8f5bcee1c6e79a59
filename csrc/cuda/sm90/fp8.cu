// The FP8 kernels that run on their own.
#include <cooperative_groups.h>

#include "cuda/sm90/fp8_transpose.cuh"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// A warp calls `body(column, values)` for the packs of a row, with four loads in flight.
template <class T, class Body>
__device__ __forceinline__ void for_each_pack(const void* matrix, int64_t row, int columns, Body&& body) {
  constexpr int kLoads = 4, kStride = 32 * kPack;
  const T* from = static_cast<const T*>(matrix) + row * columns;
  for (int first = threadIdx.x % 32 * kPack; first < columns; first += kLoads * kStride) {
    uint4 packs[kLoads] = {};
    UNROLLED(p, kLoads)
      if (first + p * kStride < columns) packs[p] = *reinterpret_cast<const uint4*>(from + first + p * kStride);
    UNROLLED(p, kLoads) {
      float values[kPack];
      UNROLLED(i, kPack) values[i] = float(reinterpret_cast<const Pack<T>&>(packs[p]).at[i]);
      if (first + p * kStride < columns) body(first + p * kStride, values);
    }
  }
}

template <class T>
__device__ __forceinline__ Extent extent_of(const void* matrix, int64_t row, int columns) {
  Extent extent;
  for_each_pack<T>(matrix, row, columns, [&](int, const auto& values) { extent.add(values); });
  return extent.of_warp();
}

template <class T, Fp8Format format>
__device__ __forceinline__ void round_row(const void* matrix, int64_t row, int columns, float scale, uint8_t* bytes) {
  const float inverse = 1 / scale;
  for_each_pack<T>(matrix, row, columns, [&](int column, const auto& values) {
    store_fp8<format>(bytes + row * columns + column, values, inverse);
  });
}

// The second reading of a row finds it in the cache. The last rows go first, as in the norm.
template <class T, Fp8Format format>
__global__ void __launch_bounds__(kThreads) round_rows(const RoundRows args) {
  const int64_t row = args.rows - 1 - (int64_t(blockIdx.x) * kWarps + threadIdx.x / 32);
  if (row < 0) return;
  const Fp8Row own =
      args.has_scales ? args.into.rows[row] : extent_of<T>(args.values, row, args.columns).row(format, args.columns);
  if (!args.has_scales && threadIdx.x % 32 == 0) args.into.rows[row] = own;
  round_row<T, format>(args.values, row, args.columns, own.scale, args.into.bytes);
}

__device__ __forceinline__ Fp8Range widest(const Fp8Range& a, const Fp8Range& b) {
  return {0, fmaxf(a.largest, b.largest), fmaxf(a.row_norm, b.row_norm), fmaxf(a.bias, b.bias)};
}

__device__ __forceinline__ Fp8Range widest_of_block(Fp8Range range) {
  __shared__ Fp8Range of_warp[kWarps];
  range = {0, warp_max(range.largest), warp_max(range.row_norm), warp_max(range.bias)};
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = range;
  __syncthreads();
  UNROLLED(warp, kWarps) range = widest(range, of_warp[warp]);
  return range;
}

template <class T>
__global__ void __launch_bounds__(kThreads) measure_weights(const __grid_constant__ RoundWeights args) {
  const RoundWeights::Weight& weight = args.weights[blockIdx.y];
  Fp8Range range{};
  for (int row = blockIdx.x * kWarps + threadIdx.x / 32; row < weight.rows; row += gridDim.x * kWarps) {
    const float bias = weight.bias ? float(static_cast<const T*>(weight.bias)[row]) : 0.f;
    const Extent extent = extent_of<T>(weight.values, row, weight.columns);
    range = widest(range, {0, extent.largest, norm_of(extent.squares, weight.columns), fabsf(bias)});
  }
  range = widest_of_block(range);
  if (threadIdx.x == 0) args.partials[blockIdx.y * gridDim.x + blockIdx.x] = range;
}

template <class T>
__global__ void __launch_bounds__(kThreads) round_weights(const __grid_constant__ RoundWeights args) {
  static_assert(RoundWeights::kParts == kThreads);
  const RoundWeights::Weight& weight = args.weights[blockIdx.y];
  Fp8Range range = widest_of_block(args.partials[blockIdx.y * gridDim.x + threadIdx.x]);
  range.scale = fp8_scale(range.largest, Fp8Format::e4m3);
  if (blockIdx.x == 0 && threadIdx.x == 0) args.ranges[blockIdx.y] = range;
  for (int row = blockIdx.x * kWarps + threadIdx.x / 32; row < weight.rows; row += gridDim.x * kWarps) {
    round_row<T, Fp8Format::e4m3>(weight.values, row, weight.columns, range.scale, weight.bytes);
  }
}

__global__ void __launch_bounds__(kThreads) bound_rows(const BoundRows args) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.rows) args.into[row] = args.bound(row);
}

// One cluster: a single block would take 10 microseconds, and a second launch half as much.
constexpr int kShareBlocks = 8, kShareThreads = 1024;

__global__ void __cluster_dims__(kShareBlocks, 1, 1) __launch_bounds__(kShareThreads)
    share_scales(const ShareScales args) {
  constexpr int kStride = kShareBlocks * kShareThreads;
  __shared__ int of_warp[32];
  const auto cluster = cooperative_groups::this_cluster();
  const int first = blockIdx.x * kShareThreads + threadIdx.x, lane = threadIdx.x % 32;
  int largest = INT_MIN;
#pragma unroll 4
  for (int row = first; row < args.rows; row += kStride) largest = max(largest, args.exponent(row));
  largest = __reduce_max_sync(kWholeWarp, largest);
  if (lane == 0) of_warp[threadIdx.x / 32] = largest;
  cluster.sync();
  UNROLLED(block, kShareBlocks) largest = max(largest, cluster.map_shared_rank(of_warp, block)[lane]);
  largest = __reduce_max_sync(kWholeWarp, largest);
  cluster.barrier_arrive();
#pragma unroll 4
  for (int row = first; row < args.padded_rows; row += kStride) args.shares[row] = args.share(row, largest);
  if (first == 0) *args.scale = ldexpf(1, largest);
  cluster.barrier_wait();  // a block must outlive the others' reads of its memory
}

__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Transpose args) {
  __shared__ sm90::Transposer transposer;
  if (threadIdx.x == 0) transposer.initialize();
  __syncthreads();
  transposer.work(args);
}

}  // namespace

void RoundRows::on_cuda(const Gpu& gpu) const {
  dispatch_half(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto kernel = format == Fp8Format::e4m3 ? round_rows<T, Fp8Format::e4m3> : round_rows<T, Fp8Format::e5m2>;
    kernel<<<ceil_div(rows, kWarps), kThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("round_rows");
}

void RoundWeights::on_cuda(const Gpu& gpu) const {
  dispatch_half(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    for (const auto kernel : {measure_weights<T>, round_weights<T>}) {
      kernel<<<dim3(kParts, kCount), kThreads, 0, gpu.stream>>>(*this);
    }
  });
  check_launch("round_weights");
}

void BoundRows::on_cuda(const Gpu& gpu) const {
  bound_rows<<<ceil_div(rows, kThreads), kThreads, 0, gpu.stream>>>(*this);
  check_launch("bound_rows");
}

void ShareScales::on_cuda(const Gpu& gpu) const {
  share_scales<<<kShareBlocks, kShareThreads, 0, gpu.stream>>>(*this);
  check_launch("share_scales");
}

void Transpose::on_cuda(const Gpu& gpu) const {
  transpose<<<4 * gpu.multiprocessors, kThreads, 0, gpu.stream>>>(*this);
  check_launch("transpose");
}

}  // namespace engine::kernels
