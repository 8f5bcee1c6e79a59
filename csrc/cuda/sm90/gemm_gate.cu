// The epilogue of a gated activation. A tile's first strip is of the gate, and its second has the same columns of `up`.
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

struct GateArguments {
  CUtensorMap output, gate, up, rounded;
  kernels::GemmGate gemm;
};

template <class T, class A, int slabs>
struct Gated {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<A, slabs, Major::K>;
  using Arguments = GateArguments;

  static constexpr bool kFp8 = Stage::kFp8;
  using Rounded = BytePiece<Fp8Format::e4m3>;

  struct Shared {
    Piece<T> gate[kWarps], up[kWarps], output[kWarps];
    Rounded rounded[kFp8 ? kWarps : 1];

    __device__ void initialize() {}
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;
  RowScales scales;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) {
    if constexpr (kFp8) scales.load(arguments.gemm.rounded.rows, arguments.gemm.rows, tile);
    const T* bias = static_cast<const T*>(arguments.gemm.bias);
    const int columns = arguments.gemm.columns;
    UNROLLED(strip, kStrips) start_strip<T>(bias + strip * columns, tile.column / 2, bias ? columns : 0, strip, sums);
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    Piece<T>&gate = shared.gate[warp], &up = shared.up[warp], &output = shared.output[warp];
    UNROLLED(slab, slabs) {
      const Corner corner = corner_of<slabs>({tile.row, tile.column / 2}, slab, warp);
      await_stores<1>();
      UNROLLED(strip, kStrips) {
        PieceSums values;
        copy_piece(sums, strip * slabs + slab, values);
        UNROLLED(pack, kPiecePacks) (strip ? up : gate).write(pack, values[pack]);
      }
      start_stores([&] {
        if (arguments.gemm.gate.data) gate.store(arguments.gate, corner), up.store(arguments.up, corner);
      });
      await_stores<1>();
      const float2 inverse_scales = kFp8 ? scales.inverse_of(slab) : float2{};
      const float2 largest = activate(gate, up, output, inverse_scales);
      start_stores([&] {
        output.store(arguments.output, corner);
        if constexpr (kFp8) shared.rounded[warp].store(arguments.rounded, corner);
      });
      UNROLLED(half, 2) {
        const int row = corner.row + threadIdx.x % 32 / 4 + 8 * half;
        const float scaled = half ? largest.y * inverse_scales.y : largest.x * inverse_scales.x;
        if (kFp8 && row < arguments.gemm.rows) arguments.gemm.rounded.fits[row].note(scaled, Fp8Format::e4m3);
      }
    }
  }

  // From the rounded operands and at full accuracy, so that backward recomputes the very same output. Returns the
  // largest value of each of the thread's rows.
  __device__ __forceinline__ float2 activate(Piece<T>& gate, Piece<T>& up, Piece<T>& output,
                                             float2 inverse_scales) const {
    float largest[2] = {};
    with_curve<float, Family::gated>(arguments.gemm.activation, [&](auto curve) {
#pragma unroll 2
      for (int pack = 0; pack < kPiecePacks; ++pack) {
        const Pack<T> input = gate.read(pack), factor = up.read(pack);
        float values[kPack];
        UNROLLED(i, kPack) values[i] = curve(float(input.at[i])).value * float(factor.at[i]);
        output.write(pack, values);
        if constexpr (kFp8) shared.rounded[warp].write(pack, values, inverse_scales);
        UNROLLED(i, kPack) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(values[i]));
      }
    });
    return {largest[0], largest[1]};
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void GemmGate::on_cuda(const Gpu& gpu) const {
  using namespace sm90::gemm;
  const GateArguments arguments{piece_map(output, *this), piece_map(gate, *this), piece_map(up, *this),
                                result_map({rounded.bytes, columns}, *this), *this};
  dispatch_tile<E4m3>(*this, [&](auto tag, auto of_a, auto slabs) {
    using Epilogue = Gated<TypeOf<decltype(tag)>, TypeOf<decltype(of_a)>, slabs.value>;
    launch<Epilogue>(*this, HalvedOperands::of(*this), 2 * columns, arguments, gpu);
  });
}

}  // namespace engine::kernels
