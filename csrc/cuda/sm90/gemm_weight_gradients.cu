// Several weight gradients in one launch. Each alone has too few tiles to fill the GPU.
#include "cuda/sm90/gemm.cuh"

namespace engine::sm90::gemm {

using kernels::WeightGradientGemms;

struct TileOfGroup : Corner {
  int product;
};

struct GroupOperands {
  Operands of[WeightGradientGemms::kMost];
};

// The tiles of each product follow those of the one before.
struct GroupSchedule {
  Schedule of[WeightGradientGemms::kMost];
  int total, steps;

  __host__ __device__ int tiles() const { return total; }
  __device__ TileOfGroup tile(int index) const {
    int product = 0;
    while (index >= of[product].tiles()) index -= of[product++].tiles();
    return {of[product].tile(index), product};
  }
};

__device__ __forceinline__ const Operands& operands_of(const GroupOperands& operands, TileOfGroup tile) {
  return operands.of[tile.product];
}

// Writes straight from the registers, since the type of a gradient is known only at run time.
template <class T>
struct WeightGradient {
  static constexpr int kSlabs = kCluster;
  static constexpr bool kStartsSums = false;
  using Stage = gemm::Stage<T, kSlabs, Major::MN, Major::MN>;
  using Arguments = WeightGradientGemms;

  struct Shared {
    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(TileOfGroup, Accumulators<kSlabs>&) const {}

  __device__ __forceinline__ void finish(TileOfGroup tile, const Accumulators<kSlabs>& sums) const {
    const WeightGradientGemms::Product& product = arguments.products[tile.product];
    product.d_weight.type == Type::fp32 ? write<float>(product, tile, sums) : write<T>(product, tile, sums);
  }

  template <class Out>
  __device__ __forceinline__ void write(const WeightGradientGemms::Product& product, Corner tile,
                                        const Accumulators<kSlabs>& sums) const {
    const Corner own = first_of_thread(tile);
    UNROLLED(i, 2 * kSlabs) {
      const int row = own.row + i / 2 * kSlabRows + i % 2 * 8, left = row < product.out ? product.in - own.column : 0;
      auto* into = static_cast<Pair<Out>*>(product.d_weight.data) + (int64_t(row) * product.in + own.column) / 2;
      Pair<Out> before[kTileColumns / 8] = {};
      if (product.d_weight.accumulate) {
        UNROLLED(j, kTileColumns / 8)
          if (8 * j < left) before[j] = into[4 * j];
      }
      UNROLLED(j, kTileColumns / 8) {
        const float* pair = &sums[i / 2][4 * j + i % 2 * 2];
        if (8 * j < left) into[4 * j] = {Out(pair[0] + float(before[j].at[0])), Out(pair[1] + float(before[j].at[1]))};
      }
    }
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

using namespace sm90::gemm;

void WeightGradientGemms::on_cuda(const Gpu& gpu) const {
  GroupOperands operands{};
  GroupSchedule schedule{};
  for (int i = 0; i < count; ++i) {
    const auto& [d_output, x, out, in, d_weight] = products[i];
    operands.of[i] = {sm90::matrix_map(d_output, tokens, out, out, kTileDepth),
                      sm90::matrix_map(x, tokens, in, in, kTileDepth)};
    schedule.of[i] = Schedule::of(out, in, tokens, HopperGemm::kShortTile);
    schedule.total += schedule.of[i].tiles(), schedule.steps = schedule.of[i].steps;
  }
  dispatch_half(
      type, [&](auto tag) { launch<WeightGradient<typename decltype(tag)::type>>(operands, schedule, *this, gpu); });
}

}  // namespace engine::kernels
