#include "cuda/common.cuh"
#include "kernels/rows.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kWarps = 4;  // each takes one row

template <class From, class To>
__global__ void __launch_bounds__(32 * kWarps) move_rows(const MoveRows args) {
  const int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32, columns = args.columns;
  if (row >= args.output_rows) return;
  const int64_t source = args.source_of(row);
  const From* from = static_cast<const From*>(args.input.data) + source * columns;
  To* into = static_cast<To*>(args.output.data) + row * columns;
  for (int64_t column = threadIdx.x % 32 * kPack; column < columns; column += 32 * kPack) {
    const Pack<From> pack = load_pack(from, column, source < 0 ? 0 : columns, columns % kPack == 0);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = float(pack.at[i]);
    store_pack(into, column, columns, columns % kPack == 0, narrow<To>(values));
  }
}

}  // namespace

void MoveRows::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(input.type, [&](auto from) {
    dispatch_up_to_fp32(output.type, [&](auto to) {
      move_rows<typename decltype(from)::type, typename decltype(to)::type>
          <<<ceil_div(output_rows, kWarps), 32 * kWarps, 0, gpu.stream>>>(*this);
    });
  });
  check_launch("move_rows");
}

}  // namespace engine::kernels
