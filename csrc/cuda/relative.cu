#include "cuda/common.cuh"
#include "kernels/relative.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kSpreadThreads = 192, kFoldThreads = 256;

// A block for each distance.
template <class T>
__global__ void __launch_bounds__(kSpreadThreads) spread_buckets(const __grid_constant__ SpreadBuckets args) {
  __shared__ int row;
  if (threadIdx.x == 0) args.rows[blockIdx.x] = row = args.buckets.row_of(int(blockIdx.x) - args.distances.most());
  __syncthreads();
  const T* from = static_cast<const T*>(args.table) + row * 3 * args.width;
  T* into = static_cast<T*>(args.by_distance) + blockIdx.x * 2 * args.width;
  const bool aligned = args.width % kPack == 0;
  for (int column = threadIdx.x * kPack; column < 2 * args.width; column += kSpreadThreads * kPack) {
    store_pack(into, column, 2 * args.width, aligned, load_pack(from, column, 2 * args.width, aligned));
  }
}

__global__ void __launch_bounds__(kFoldThreads) fold_buckets(const __grid_constant__ FoldBuckets args) {
  __shared__ Range own;
  const int bucket = blockIdx.x, count = args.distances.rows();
  if (threadIdx.x == 0) own = {0, 0};
  __syncthreads();
  for (int row = threadIdx.x; row < count; row += blockDim.x) {
    if (args.rows[row] != bucket) continue;
    if (row == 0 || args.rows[row - 1] != bucket) own.begin = row;
    if (row == count - 1 || args.rows[row + 1] != bucket) own.end = row + 1;
  }
  __syncthreads();
  const int side = blockIdx.y;
  const Range covered = side < 2 ? args.distances.covered(side == 0) : Range{0, 0};
  const int begin = max(own.begin, covered.begin), end = min(own.end, covered.end);
  for (int column = threadIdx.x; column < args.width; column += kFoldThreads) {
    float sum = 0;
    for (int64_t part = 0; part < args.parts; ++part) {
#pragma unroll 8
      for (int row = begin; row < end; ++row)
        sum += args.partials[(2 * (part * count + row) + side) * args.width + column];
    }
    write(args.d_table, (3 * int64_t(bucket) + side) * args.width + column, sum);
  }
}

}  // namespace

void SpreadBuckets::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(type, [&](auto tag) {
    spread_buckets<typename decltype(tag)::type><<<distances.rows(), kSpreadThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("spread_buckets");
}

void FoldBuckets::on_cuda(const Gpu& gpu) const {
  fold_buckets<<<dim3(table_rows, 3), kFoldThreads, 0, gpu.stream>>>(*this);
  check_launch("fold_buckets");
}

}  // namespace engine::kernels
