// Several weight gradients in one launch. Each alone has too few tiles to fill the GPU.
#include "cuda/sm90/gemm_epilogue.cuh"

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

constexpr int kFp32Columns = kBoxColumns / 2;  // of a piece

struct WeightGradientArguments : WeightGradientGemms {
  CUtensorMap buffers[kMost];  // of the gradients that are fp32
};

// The copy engine writes an fp32 buffer or adds to it, so no warp waits for its old values. A gradient in half
// precision is written straight from the registers.
template <class T>
struct WeightGradient {
  static constexpr int kSlabs = kCluster;
  static constexpr bool kStartsSums = false;
  using Stage = gemm::Stage<T, kSlabs, Major::MN, Major::MN>;
  using Arguments = WeightGradientArguments;

  static constexpr int kAcross = kTileColumns / kFp32Columns;
  struct Shared {
    Piece<T> slots[kWarps][kAcross];

    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(TileOfGroup, Accumulators<kSlabs>&) const {}

  __device__ __forceinline__ void finish(TileOfGroup tile, const Accumulators<kSlabs>& sums) const {
    const WeightGradientGemms::Product& product = arguments.products[tile.product];
    if (product.d_weight.type != Type::fp32) return write_half(product, tile, sums);
    write_fp32(arguments.buffers[tile.product], product.d_weight.accumulate, tile, sums);
  }

  __device__ __forceinline__ void write_fp32(const CUtensorMap& buffer, bool adds, Corner tile,
                                             const Accumulators<kSlabs>& sums) const {
    UNROLLED(piece, kSlabs * kAcross) {
      const int slab = piece / kAcross, slot = piece % kAcross;
      Piece<T>& values = shared.slots[warp][slot];
      const float* own = &sums[slab][slot * kFp32Columns / 2];
      await_stores<kAcross - 1>();
      UNROLLED(i, kFp32Columns / 4) values.fp32_pair(i) = {own[2 * i], own[2 * i + 1]};
      start_stores([&] {
        const Corner corner{corner_of<kSlabs>(tile, slab, warp).row, tile.column + slot * kFp32Columns};
        adds ? cute::SM90_TMA_REDUCE_ADD_2D::copy(&buffer, &values, corner.column, corner.row)
             : values.store(buffer, corner);
      });
    }
  }

  __device__ __forceinline__ void write_half(const WeightGradientGemms::Product& product, Corner tile,
                                             const Accumulators<kSlabs>& sums) const {
    const Corner own = first_of_thread(tile);
    UNROLLED(i, 2 * kSlabs) {
      const int row = own.row + i / 2 * kSlabRows + i % 2 * 8, left = row < product.out ? product.in - own.column : 0;
      auto* into = static_cast<Pair<T>*>(product.d_weight.data) + (int64_t(row) * product.in + own.column) / 2;
      Pair<T> before[kTileColumns / 8] = {};
      if (product.d_weight.accumulate) {
        UNROLLED(j, kTileColumns / 8)
          if (8 * j < left) before[j] = into[4 * j];
      }
      UNROLLED(j, kTileColumns / 8) {
        const float* pair = &sums[i / 2][4 * j + i % 2 * 2];
        if (8 * j < left) into[4 * j] = {T(pair[0] + float(before[j].at[0])), T(pair[1] + float(before[j].at[1]))};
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
  WeightGradientArguments arguments{*this};
  for (int i = 0; i < count; ++i) {
    const auto& [d_output, x, out, in, d_weight] = products[i];
    operands.of[i] = {sm90::matrix_map(d_output, tokens, out, out, kTileDepth),
                      sm90::matrix_map(x, tokens, in, in, kTileDepth)};
    if (d_weight.type == Type::fp32) {
      arguments.buffers[i] = sm90::tensor_map<2>(d_weight.data, {uint64_t(in), uint64_t(out)}, {in * sizeof(float)},
                                                 {kFp32Columns, kPieceRows}, CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
    }
    schedule.of[i] = Schedule::of(out, in, tokens, HopperGemm::kShortTile);
    schedule.total += schedule.of[i].tiles(), schedule.steps = schedule.of[i].steps;
  }
  dispatch_half(type, [&](auto tag) {
    launch<WeightGradient<typename decltype(tag)::type>>(operands, schedule, arguments, gpu);
  });
}

}  // namespace engine::kernels
