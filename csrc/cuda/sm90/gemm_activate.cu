#include "cuda/sm90/gemm_pieces.cuh"

namespace engine::kernels {
namespace {

using namespace cuda;
using namespace cuda::sm90;
using namespace cuda::sm90::gemm;

struct ForwardArguments {
  CUtensorMap output, kept;
  GemmActivate gemm;
};

template <class T>
class Forward {
 public:
  static constexpr Major kWeightMajor = Major::K;
  static constexpr bool kStartsSums = true;
  using Arguments = ForwardArguments;

  static constexpr int kSlots = 2;
  static_assert(kPieces % kSlots == 0, "a tile must start on the slot that has waited longest");
  struct Shared {
    struct Slot {
      Piece output, kept;
    } slots[kGroups * kGroupWarps][kSlots];
  };

  static __device__ void initialize(Shared&) {}

  __device__ Forward(const Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  // The sums start from the bias, so its load waits while the other group has the tensor cores.
  __device__ __forceinline__ void start(Tile tile, Accumulators& sums) const {
    struct alignas(4) Pair {
      T at[2];
    };
    const GemmActivate& gemm = arguments_.gemm;
    const int first = tile.column + threadIdx.x % 4 * 2, columns = gemm.bias ? gemm.columns : 0;
#pragma unroll
    for (int j = 0; j < kTileColumns / 8; ++j) {
      const Pair bias = first + 8 * j < columns ? static_cast<const Pair*>(gemm.bias)[first / 2 + 4 * j] : Pair{};
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) sums[i / 4][4 * j + i % 4] = float(bias.at[i % 2]);
    }
  }

  __device__ __forceinline__ void finish(Tile tile, const Accumulators& sums) const {
    with_curve<float, Family::plain, math::Accuracy::half>(arguments_.gemm.activation, [&](auto curve) {
      arguments_.gemm.kept_is_slope ? activate<true>(tile, sums, curve) : activate<false>(tile, sums, curve);
    });
  }

 private:
  template <bool keep_slope, class Curve>
  __device__ __forceinline__ void activate(Tile tile, const Accumulators& sums, Curve curve) const {
    // Tested even where it must be true: with no branch, ptxas computes pieces ahead and runs out of registers.
    const bool keep = arguments_.gemm.kept;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      auto& slot = shared_.slots[warp_][piece % kSlots];
      await_stores<kSlots - 1>();
#pragma unroll
      for (int pack = 0; pack < kPiecePacks; ++pack) {
        float values[kPack], kept[kPack];
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const float x = sums_of(sums, piece, pack)[i];
          const math::Point<float> point = curve(x);
          values[i] = point.value, kept[i] = keep_slope ? point.slope : x;
        }
        slot.output.write(pack, narrow<T>(values));
        if (keep) slot.kept.write(pack, narrow<T>(kept));
      }
      start_copies([&] {
        slot.output.store(arguments_.output, corner_of(tile, piece, warp_));
        if (keep) slot.kept.store(arguments_.kept, corner_of(tile, piece, warp_));
      });
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  int warp_;
};

}  // namespace

void GemmActivate::on_cuda(const Gpu& gpu) const {
  launch<Forward>(*this, ForwardArguments{piece_map(output, *this), piece_map(kept, *this), *this}, gpu);
}

}  // namespace engine::kernels
