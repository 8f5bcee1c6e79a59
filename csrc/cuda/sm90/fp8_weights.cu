#include "cuda/fp8_weights.cuh"

namespace engine::kernels {
namespace {

using namespace cuda;

template <bool measures>
__global__ void __launch_bounds__(kPartThreads) weight_parts(const __grid_constant__ RoundWeights args) {
  const Fp8Copy& copy = args.copies[blockIdx.y];
  if (!measures && !copy.range->stale) return;
  for (int64_t begin = blockIdx.x * kFp8Part; begin < copy.size; begin += gridDim.x * kFp8Part) {
    const Fp8Extent extent = round_part({copy.values, args.type}, begin, copy.size, measures ? nullptr : copy.bytes,
                                        measures ? 1 : copy.range->scale);
    if (measures && threadIdx.x == 0) copy.parts[begin / kFp8Part] = extent;
  }
}

__global__ void __launch_bounds__(kPartThreads) settle_weights(const __grid_constant__ RoundWeights args) {
  const Fp8Copy& copy = args.copies[blockIdx.x];
  if (!copy.part_count) return;
  Fp8Extent most;
  for (int part = threadIdx.x; part < copy.part_count; part += kPartThreads) most.widen(copy.parts[part]);
  most = most_of_block(most);
  if (threadIdx.x == 0) copy.settle(most, args.written);
}

}  // namespace

void RoundWeights::on_cuda(const Gpu& gpu) const {
  const dim3 grid(ceil_div(8 * gpu.multiprocessors, count), count);
  if (!written) weight_parts<true><<<grid, kPartThreads, 0, gpu.stream>>>(*this);
  settle_weights<<<count, kPartThreads, 0, gpu.stream>>>(*this);
  weight_parts<false><<<grid, kPartThreads, 0, gpu.stream>>>(*this);
  check_launch("round_weights");
}

}  // namespace engine::kernels
