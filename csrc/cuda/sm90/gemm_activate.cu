// The epilogues that only write: a plain product's, and an activation's.
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

struct PlainArguments {
  CUtensorMap output;
  kernels::PlainGemm gemm;
};

template <class T, class A, int slabs, Major major>
struct Plain {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<A, slabs, major>;
  using Arguments = PlainArguments;
  using Shared = OutputPieces<T>;

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) const {
    if constexpr (major == Major::MN && slabs < 3) {
      start_from_addend<T>(arguments.gemm.addend, arguments.gemm.rows, arguments.gemm.columns, tile, sums);
    } else {
      start_from_bias<T>(arguments.gemm.bias, arguments.gemm.columns, tile, sums);
    }
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    shared.write(sums, arguments.output, tile, warp);
  }
};

template <Major major, class Fp8>
void launch_plain(const kernels::PlainGemm& gemm, const Gpu& gpu) {
  const PlainArguments arguments{piece_map(gemm.output, gemm), gemm};
  const auto with_tile = [&](auto tag, auto of_a, auto slabs) {
    launch<Plain<TypeOf<decltype(tag)>, TypeOf<decltype(of_a)>, slabs.value, major>>(gemm, arguments, gpu);
  };
  if (gemm.tile_rows != HopperGemm::kLowTile) return dispatch_tile<Fp8, 3>(gemm, with_tile);
  dispatch_half(gemm.type, [&](auto tag) { with_tile(tag, tag, Slabs<1>{}); });
}

struct ForwardArguments {
  CUtensorMap output, kept;
  kernels::GemmActivate gemm;
};

template <class T, class A, int slabs>
struct Forward {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<A, slabs, Major::K>;
  using Arguments = ForwardArguments;

  using Output = std::conditional_t<Stage::kFp8, BytePiece<Fp8Format::e4m3>, Piece<T>>;

  struct Shared {
    Piece<T> kept[kWarps][kSlots];
    Output output[kWarps][kSlots];

    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;
  RowScales scales;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) {
    start_from_bias<T>(arguments.gemm.bias, arguments.gemm.columns, tile, sums);
    if constexpr (Stage::kFp8) scales.load(arguments.gemm.output_rows, arguments.gemm.rows, tile);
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
      Output& output = shared.output[warp][piece % kSlots];
      const float2 inverse_scales = Stage::kFp8 ? scales.inverse_of(piece % slabs) : float2{};
      Piece<T>& kept = shared.kept[warp][piece % kSlots];
      await_stores<kSlots - 1>();
      UNROLLED(pack, kPiecePacks) {
        float values[kPack], slopes[kPack];
        UNROLLED(i, kPack) {
          const math::Point<float> point = curve(x[pack][i]);
          values[i] = point.value, slopes[i] = point.slope;
        }
        write_result(output, pack, values, inverse_scales);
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
  forward ? launch_plain<Major::K, E4m3>(*this, gpu) : launch_plain<Major::MN, E5m2>(*this, gpu);
}

void GemmActivate::on_cuda(const Gpu& gpu) const {
  const ForwardArguments arguments{result_map(output, *this), piece_map(kept, *this), *this};
  dispatch_tile<E4m3>(*this, [&](auto tag, auto of_a, auto slabs) {
    launch<Forward<TypeOf<decltype(tag)>, TypeOf<decltype(of_a)>, slabs.value>>(*this, arguments, gpu);
  });
}

}  // namespace engine::kernels
