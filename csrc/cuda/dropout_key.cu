#include "cuda/launch.cuh"
#include "kernels/dropout.h"
#include "kernels/dropout_key.h"

namespace engine::kernels {
namespace {

// The number that torch.randint would draw, so that a compiled layer, which calls that, can draw the same key.
__global__ void draw_keys(DrawKeys args) {
  cuda::await_earlier_kernels();
  const uint64_t seed = args.replayed_seed ? *args.replayed_seed : args.seed;
  const uint64_t place = (args.offset + (args.replayed_offset ? *args.replayed_offset : 0)) / 4 + blockIdx.x;
  const Words drawn = philox<10>({uint32_t(place), uint32_t(place >> 32), 0, 0}, seed);
  args.keys[blockIdx.x] = args.lowest + (uint64_t(drawn.x) << 32 | drawn.y) % (1ull << 62);
}

}  // namespace

void DrawKeys::on_cuda(int count, const Gpu& gpu) const {
  cuda::launch_early("draw_keys", draw_keys, count, 1, 0, gpu, *this);
}

}  // namespace engine::kernels
