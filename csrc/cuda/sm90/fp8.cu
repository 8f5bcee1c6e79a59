// The FP8 kernels that run on their own.
#include <cooperative_groups.h>

#include "cuda/fp8_weights.cuh"
#include "cuda/sm90/fp8_transpose.cuh"

namespace engine::kernels {
namespace {

using namespace cuda;

// How a kernel of a few microseconds begins: the next one may set itself up, and the last one must have ended.
__device__ __forceinline__ void begin_short_kernel() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}
using sm90::gemm::TransposeJobs, sm90::gemm::Transposer;

constexpr int kThreads = kPartThreads, kWarps = kThreads / 32;

// A lane's part of the columns of a row from `start` on, with all its loads in flight at once.
template <class T, int count>
class Packs {
 public:
  static constexpr int kStride = 32 * kPack, kColumns = count * kStride;

  __device__ __forceinline__ Packs(const T* row, int start, int columns)
      : first_(start + threadIdx.x % 32 * kPack), end_(columns) {
    UNROLLED(p, count)
      if (first_ + p * kStride < end_) packs_[p] = *reinterpret_cast<const uint4*>(row + first_ + p * kStride);
  }

  // Calls `body(column, values)`.
  template <class Body>
  __device__ __forceinline__ void for_each(Body&& body) const {
    UNROLLED(p, count) {
      uint4 pack = packs_[p];
      asm volatile("" : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w));  // or the floats would be kept
      float values[kPack];
      widen<T>(pack, values);
      if (first_ + p * kStride < end_) body(first_ + p * kStride, values);
    }
  }

 private:
  int first_, end_;
  uint4 packs_[count] = {};
};

template <class T, class Body>
__device__ __forceinline__ void for_each_pack(const T* row, int start, int columns, Body&& body) {
  using Four = Packs<T, 4>;
  for (; start < columns; start += Four::kColumns) Four(row, start, columns).for_each(body);
}

// A warp holds the first `held` packs of each lane in registers, and reads the rest of a row twice. The last rows go
// first, as in the norm.
template <class T, Fp8Format format, int held>
__global__ void __launch_bounds__(kThreads) round_rows(const RoundRows args) {
  begin_short_kernel();
  const int64_t row = args.rows - 1 - (int64_t(blockIdx.x) * kWarps + threadIdx.x / 32);
  if (row < 0 || (args.fits && Fp8Fit(args.fits[row]).serves())) return;
  const T* from = static_cast<const T*>(args.values) + row * args.columns;
  const int columns = args.columns, rest = Packs<T, held>::kColumns;
  const Packs<T, held> packs(from, 0, columns);
  Fp8Row own;
  if (args.has_scales) {
    own = args.into.rows[row];
  } else {
    Extent extent;
    const auto measure = [&](int, const auto& values) { extent.add(values); };
    packs.for_each(measure), for_each_pack(from, rest, columns, measure);
    own = extent.of_warp().row(format, columns);
    if (threadIdx.x % 32 == 0) args.into.rows[row] = own;
  }
  const float inverse = 1 / own.scale;
  uint8_t* to = args.into.bytes + row * columns;
  const auto store = [&](int column, const auto& values) { to_fp8<format>(values, inverse).store(to + column); };
  packs.for_each(store), for_each_pack(from, rest, columns, store);
}

template <class T, Fp8Format format>
auto for_width(int64_t columns) {
  if (columns <= Packs<T, 5>::kColumns) return round_rows<T, format, 5>;
  return columns <= Packs<T, 9>::kColumns ? round_rows<T, format, 9> : round_rows<T, format, 12>;
}

__global__ void __launch_bounds__(kThreads) bound_rows(const BoundRows args) {
  begin_short_kernel();
  float largest = 0;
  for (int64_t begin = 0; begin < args.bias_size; begin += kFp8Part) {
    largest = fmaxf(largest, round_part(args.bias, begin, args.bias_size, nullptr, 1).largest);
  }
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.rows) args.into[row] = args.bound(row, largest);
}

__global__ void __launch_bounds__(kThreads) estimate_scales(const EstimateScales args) {
  begin_short_kernel();
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.rows) args.estimate(row);
}

// One cluster, so that eight multiprocessors share the reading and still agree on the largest in one launch.
constexpr int kShareBlocks = 8, kShareThreads = 1024;

__global__ void __cluster_dims__(kShareBlocks, 1, 1) __launch_bounds__(kShareThreads)
    share_scales(const ShareScales args) {
  begin_short_kernel();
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

constexpr int kTransposers = 4;

__global__ void __launch_bounds__(32 * kTransposers) transpose(const __grid_constant__ TransposeJobs jobs) {
  __shared__ __align__(512) Transposer transposers[kTransposers];
  __shared__ uint64_t arrived[kTransposers];
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kTransposers) sm90::gemm::Barrier::init(&arrived[threadIdx.x], 1);
  cute::tma_store_fence();
  __syncthreads();
  transposers[warp].work(jobs, blockIdx.x * kTransposers + warp, gridDim.x * kTransposers, &arrived[warp]);
}

}  // namespace

void RoundRows::on_cuda(const Gpu& gpu) const {
  dispatch_half(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto kernel =
        format == Fp8Format::e4m3 ? for_width<T, Fp8Format::e4m3>(columns) : for_width<T, Fp8Format::e5m2>(columns);
    launch_early("round_rows", kernel, ceil_div(rows, kWarps), kThreads, 0, gpu, *this);
  });
}

void EstimateScales::on_cuda(const Gpu& gpu) const {
  launch_early("estimate_scales", estimate_scales, ceil_div(rows, kThreads), kThreads, 0, gpu, *this);
}

void BoundRows::on_cuda(const Gpu& gpu) const {
  launch_early("bound_rows", bound_rows, ceil_div(rows, kThreads), kThreads, 0, gpu, *this);
}

void ShareScales::on_cuda(const Gpu& gpu) const {
  launch_early("share_scales", share_scales, kShareBlocks, kShareThreads, 0, gpu, *this);
}

void Transpose::on_cuda(const Gpu& gpu) const {
  transpose<<<6 * gpu.multiprocessors, 32 * kTransposers, 0, gpu.stream>>>(TransposeJobs::of(*this));
  check_launch("transpose");
}

}  // namespace engine::kernels
