// The epilogues that only write: a plain product's, and an activation's.
#include "cuda/sm90/gemm_epilogue.cuh"

namespace engine::sm90::gemm {

struct PlainArguments {
  CUtensorMap output;
  kernels::PlainGemm gemm;
};

template <class T, int slabs, Major major>
struct Plain {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<T, slabs, major>;
  using Arguments = PlainArguments;
  using Shared = OutputPieces<T>;

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) const {
    if constexpr (major == Major::MN && slabs < 3) {
      start_from_addend<T>(arguments.gemm.addend, arguments.gemm, tile, sums);
    } else {
      start_from_bias<T>(arguments.gemm.bias, arguments.gemm.columns, tile, sums);
    }
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    shared.write(sums, arguments.output, tile, warp);
  }
};

struct ForwardArguments {
  CUtensorMap output, kept;
  kernels::GemmActivate gemm;
};

template <class T, int slabs>
struct Forward {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<T, slabs, Major::K>;
  using Arguments = ForwardArguments;

  struct Shared {
    Piece<T> output[kWarps][kSlots], kept[kWarps][kSlots];

    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) const {
    start_from_bias<T>(arguments.gemm.bias, arguments.gemm.columns, tile, sums);
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    with_curve<float, Family::plain, math::Accuracy::half>(arguments.gemm.activation, [&](auto curve) {
      arguments.gemm.keep_slope ? activate<true>(tile, sums, curve) : activate<false>(tile, sums, curve);
    });
  }

  template <bool keep_slope, class Curve>
  __device__ __forceinline__ void activate(Corner tile, const Accumulators<slabs>& sums, Curve curve) const {
    const bool keep = keep_slope || arguments.gemm.kept.data;
    loop_over_pieces(sums, [&](int piece, const PieceSums& x) {
      Piece<T>& output = shared.output[warp][piece % kSlots];
      Piece<T>& kept = shared.kept[warp][piece % kSlots];
      await_stores<kSlots - 1>();
      UNROLLED(pack, kPiecePacks) {
        float values[kPack], slopes[kPack];
        UNROLLED(i, kPack) {
          const math::Point<float> point = curve(x[pack][i]);
          values[i] = point.value, slopes[i] = point.slope;
        }
        output.write(pack, values);
        if constexpr (keep_slope) kept.write(pack, slopes);
      }
      if (!keep_slope && keep) {
        UNROLLED(pack, kPiecePacks) kept.write(pack, x[pack]);
      }
      start_stores([&] {
        output.store(arguments.output, corner_of<slabs>(tile, piece, warp));
        if (keep) kept.store(arguments.kept, corner_of<slabs>(tile, piece, warp));
      });
    });
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

using namespace sm90::gemm;

void PlainGemm::on_cuda(const Gpu& gpu) const {
  const PlainArguments arguments{piece_map(output, *this), *this};
  const auto with_tile = [&](auto tag, auto slabs) {
    using T = typename decltype(tag)::type;
    forward ? launch<Plain<T, slabs.value, Major::K>>(*this, arguments, gpu)
            : launch<Plain<T, slabs.value, Major::MN>>(*this, arguments, gpu);
  };
  if (tile_rows != kLowTile) return dispatch_tile(*this, with_tile);
  dispatch_half(type, [&](auto tag) { with_tile(tag, std::integral_constant<int, 1>{}); });
}

void GemmActivate::on_cuda(const Gpu& gpu) const {
  const ForwardArguments arguments{piece_map(output, *this), piece_map(kept, *this), *this};
  dispatch_tile(*this, [&](auto tag, auto slabs) {
    launch<Forward<typename decltype(tag)::type, slabs.value>>(*this, arguments, gpu);
  });
}

}  // namespace engine::kernels
