#include "cuda/launch.cuh"
#include "kernels/column_sums.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kStrip = 32 * kPack;  // the columns of a block

template <class T, bool aligned>
__global__ void __launch_bounds__(kWarps * 32) partial_sums(PartialSums args) {
  __shared__ Wide<T> of_warp[kWarps][kPack][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t strip = int64_t(blockIdx.x) * kStrip, end = args.rows * (blockIdx.y + 1) / args.parts;
  await_earlier_kernels();
  Wide<T> sums[kPack] = {};
  constexpr int kInFlight = 4;
  for (int64_t row = args.rows * blockIdx.y / args.parts + warp; row < end; row += kInFlight * kWarps) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const T* from = static_cast<const T*>(args.matrix.data) + (row + r * kWarps) * args.columns;
      packs[r] = load_pack(from, strip + lane * kPack, row + r * kWarps < end ? args.columns : 0, aligned);
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] += Wide<T>(packs[r].at[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_warp[warp][i][lane] = sums[i];
  __syncthreads();
  Wide<T> total = 0;
  for (int w = 0; w < kWarps; ++w) total += of_warp[w][warp][lane];
  const int64_t column = strip + lane * kPack + warp;
  if (column < args.columns) static_cast<Wide<T>*>(args.partials)[blockIdx.y * args.columns + column] = total;
}

// Small blocks all fit on the GPU at once. Each vector has its own count, so its sum does not depend on the others.
HOST_DEVICE int warps_for(int64_t parts) { return parts <= 96 ? 8 : 32; }

// A block takes 32 columns.
template <class Real>
__global__ void __launch_bounds__(1024) finish_sums(const __grid_constant__ FinishSums args) {
  __shared__ Real of_warp[32][32];
  int64_t first = int64_t(blockIdx.x) * 32;
  const FinishSums::Vector* vector = args.vectors;
  for (; first >= vector->columns; ++vector) first -= round_up(vector->columns, 32);
  const int64_t column = first + threadIdx.x;
  const bool there = column < vector->columns, writes = there && threadIdx.y == 0;
  const Real* partials = static_cast<const Real*>(vector->partials.data) + column;
  const Destination& into = vector->sums;
  await_earlier_kernels();
  const Real before = writes && into.accumulate ? read<Real>({into.data, into.type}, column) : 0;
  const int warps = warps_for(vector->parts);
  Real sum = 0;
  if (there && threadIdx.y < warps) {
#pragma unroll 8
    for (int64_t part = threadIdx.y; part < vector->parts; part += warps) sum += partials[part * vector->stride];
  }
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (!writes) return;
  for (int warp = 1; warp < warps; ++warp) sum += of_warp[warp][threadIdx.x];
  write({into.data, into.type}, column, sum + before);
}

}  // namespace

void PartialSums::on_cuda(const Gpu& gpu) const {
  static_assert(kWarps == kPack, "each warp finishes one element of every pack");
  dispatch(matrix.type, [&](auto tag) {
    dispatch_flag(columns % kPack == 0 && is_aligned(matrix.data), [&](auto aligned) {
      dim3 grid(ceil_div(columns, kStrip), parts);
      launch_early("partial_sums", partial_sums<typename decltype(tag)::type, aligned.value>, grid, kWarps * 32, 0, gpu,
                   *this);
    });
  });
}

void FinishSums::on_cuda(const Gpu& gpu) const {
  int64_t blocks = 0, parts = 0;
  for (int v = 0; v < count; ++v) blocks += ceil_div(vectors[v].columns, 32), parts = std::max(parts, vectors[v].parts);
  auto kernel = vectors[0].partials.type == Type::fp64 ? finish_sums<double> : finish_sums<float>;
  launch_early("finish_sums", kernel, blocks, dim3(32, warps_for(parts)), 0, gpu, *this);
}

}  // namespace engine::kernels
