// The epilogue that takes a gradient back through an activation, and sums its columns for the bias.
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

// A thread's column sums in a strip: element 2j + c belongs to column 8j + 2 (lane % 4) + c.
struct StripSums {
  float at[kBoxColumns / 4] = {};

  __device__ __forceinline__ void add(int pack, const float (&values)[kPack]) {
    UNROLLED(i, kPack) at[4 * pack + i / 4 * 2 + i % 2] += values[i];
  }

  // The warp's sums of columns 2 lane and 2 lane + 1. It starts again from zero.
  __device__ __forceinline__ float2 take() {
    fold<8>(), fold<4>(), fold<2>();
    const float2 result{at[0], at[1]};
    *this = {};
    return result;
  }

  // Lanes 2 * half apart trade halves of their first 2 * half sums, and each adds up the half that it kept.
  template <int half>
  __device__ __forceinline__ void fold() {
    const bool upper = threadIdx.x & 2 * half;
    UNROLLED(i, half) {
      const float low = at[i], high = at[i + half];
      at[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, 2 * half);
    }
  }
};

struct BackwardArguments {
  static constexpr int kMostOperands = 2;  // the activation's input, and `up`

  CUtensorMap operands[kMostOperands], gradients[kMostOperands], output;
  kernels::GemmActivateBackward gemm;
};

// What forward kept.
enum class From { slope, input, gate_and_up };

template <class T, class A, int slabs, From from>
struct Backward {
  static constexpr bool kGated = from == From::gate_and_up;
  static constexpr int kSlabs = slabs, kOperands = kGated ? 2 : 1;
  static constexpr bool kStartsSums = false;
  using Stage = gemm::Stage<A, slabs, Major::MN>;
  using Arguments = BackwardArguments;
  static constexpr bool kFp8 = Stage::kFp8;

  // A warp's buffers besides its slots: for the gradients in FP8, and for the output where it can be recomputed.
  static constexpr int kGradientPieces = kFp8 ? kOperands : 0, kOutputPieces = from == From::slope ? 0 : kFp8 ? 1 : 2;
  using Gradient = BytePiece<Fp8Format::e5m2>;
  using Output = std::conditional_t<kFp8, BytePiece<Fp8Format::e4m3>, Piece<T>>;

  // Each slab has a slot, which takes an operand's piece, and then in a half type its gradient in the same place. A
  // slot is filled twice a tile, so the number of the strip is the phase of its barrier.
  static_assert(kStrips == 2);
  struct Shared {
    Piece<T> slots[kWarps][slabs][kOperands];
    Gradient results[kWarps][std::max(kGradientPieces + kOutputPieces, 1)];
    float2 sums[kGroups][kGroupWarps][32];
    uint64_t arrived[kWarps][slabs];

    __device__ void initialize() {
      for (int i = 0; i < kWarps * slabs; ++i) Barrier::init(&arrived[i / slabs][i % slabs], 1);
    }
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;
  RowScales gradient_scales, output_scales;

  // The operands come while the products run: the first strip into the slots, the second as far as the L2 cache.
  // A gate's two are too many for that: asking for them holds up the loads of the products.
  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>&) {
    const kernels::GemmActivateBackward& gemm = arguments.gemm;
    if constexpr (kFp8) gradient_scales.load(gemm.gradient_rows, gemm.rows, tile);
    if constexpr (kFp8 && kGated) output_scales.load(gemm.output_rows, gemm.rows, tile);
    await_stores<0>();
    if (cute::elect_one_sync()) {
      UNROLLED(piece, slabs) {
        load(tile, piece);
        if constexpr (kGated) continue;
        const Corner later = corner_of<slabs>(tile, slabs + piece, warp);
        cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&arguments.operands[0], later.column, later.row);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    StripSums columns[kOperands];
    if constexpr (from == From::slope) {
      const auto kept_slope = [](float slope) { return math::Point<float>{0, slope}; };
      for_each_piece(sums, [&](int piece, const PieceSums& d) { scale(tile, piece, d, kept_slope, false, columns); });
    } else {
      // A gated product waits for memory, and the forward pass that it repeats had full accuracy.
      constexpr auto kAccuracy = kGated ? math::Accuracy::full : math::Accuracy::half;
      with_curve<float, kGated ? Family::gated : Family::plain, kAccuracy>(arguments.gemm.activation, [&](auto curve) {
        loop_over_pieces(sums, [&](int piece, const PieceSums& d) {
          scale(tile, piece, d, curve, arguments.gemm.output.data, columns);
        });
      });
    }
  }

  __device__ __forceinline__ void load(Corner tile, int piece) const {
    auto& slot = shared.slots[warp][piece % slabs];
    uint64_t* arrived = &shared.arrived[warp][piece % slabs];
    Barrier::arrive_and_expect_tx(arrived, sizeof slot);
    UNROLLED(k, kOperands) {
      slot[k].load(arguments.operands[k], corner_of<slabs>(tile, piece, warp), arrived);
    }
  }

  __device__ __forceinline__ auto& gradients_of(int piece) const {
    if constexpr (kFp8) {
      return shared.results[warp];
    } else {
      return shared.slots[warp][piece % slabs];
    }
  }

  template <class Curve>
  __device__ __forceinline__ void scale(Corner tile, int piece, const PieceSums& d_output, Curve curve, bool recompute,
                                        StripSums (&columns)[kOperands]) const {
    auto& slot = shared.slots[warp][piece % slabs];
    auto& results = gradients_of(piece);
    auto& output = *reinterpret_cast<Output*>(shared.results[warp] + kGradientPieces);
    const float2 of_gradients = kFp8 ? gradient_scales.inverse_of(piece % slabs) : float2{};
    const float2 of_output = kFp8 && kGated ? output_scales.inverse_of(piece % slabs) : float2{};
    Barrier::wait(&shared.arrived[warp][piece % slabs], piece / slabs);
    UNROLLED(pack, kPiecePacks) {
      const Pack<T> input = slot[0].read(pack), up = kGated ? slot[kOperands - 1].read(pack) : Pack<T>{};
      float values[kPack], gradients[kOperands][kPack];
      UNROLLED(i, kPack) {
        const math::Point<float> point = curve(float(input.at[i]));
        values[i] = point.value, gradients[0][i] = d_output[pack][i] * point.slope;
        if constexpr (kGated) {
          gradients[1][i] = d_output[pack][i] * point.value;
          values[i] *= float(up.at[i]), gradients[0][i] *= float(up.at[i]);
        }
      }
      // By now the last piece's stores have had their time.
      if (pack == 0 && kFp8) await_stores<0>();
      UNROLLED(k, kOperands)
        write_result(results[k], pack, gradients[k], of_gradients), columns[k].add(pack, gradients[k]);
      if (pack == 0 && !kFp8) await_stores<0>(), refill_after(tile, piece - 1);
      if (recompute) write_result(output, pack, values, of_output);
    }
    const kernels::GemmActivateBackward& gemm = arguments.gemm;
    const Corner corner = corner_of<slabs>(tile, piece, warp);
    start_stores([&] {
      if (gemm.d_input.data) results[0].store(arguments.gradients[0], corner);
      if (kGated && gemm.d_up.data) results[kOperands - 1].store(arguments.gradients[1], corner);
      if (recompute) output.store(arguments.output, corner);
    });
    if constexpr (kFp8) refill_after(tile, piece);
    if (piece % slabs == slabs - 1 && gemm.partials) {
      float* row = gemm.partials + int64_t(tile.row / (slabs * kSlabRows)) * kOperands * gemm.columns;
      UNROLLED(k, kOperands) store_sums(columns[k].take(), row + k * gemm.columns, corner.column);
    }
  }

  // Once `piece` has left its slot, loads the next one.
  __device__ __forceinline__ void refill_after(Corner tile, int piece) const {
    if (piece >= 0 && piece < slabs && cute::elect_one_sync()) load(tile, slabs + piece);
    __syncwarp();
  }

  // Adds up the group's warps. Rows past the end need no check: they were loaded as zeros.
  __device__ __forceinline__ void store_sums(float2 of_warp, float* row, int first_column) const {
    const int group = warp / kGroupWarps, lane = threadIdx.x % 32, column = first_column + 2 * lane;
    NamedBarrier::sync(kGroupThreads, kEpilogueBarrier + group);
    shared.sums[group][warp % kGroupWarps][lane] = of_warp;
    NamedBarrier::sync(kGroupThreads, kEpilogueBarrier + group);
    if (warp % kGroupWarps == 0 && column < arguments.gemm.columns) {
      float2 total{};
#pragma unroll
      for (const auto& part : shared.sums[group]) total.x += part[lane].x, total.y += part[lane].y;
      *reinterpret_cast<float2*>(row + column) = total;
    }
    __syncwarp();
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void GemmActivateBackward::on_cuda(const Gpu& gpu) const {
  namespace gemm = sm90::gemm;
  using gemm::From;
  const auto result = [&](const Matrix& matrix) { return gemm::result_map(matrix, *this); };
  const gemm::BackwardArguments arguments{{gemm::piece_map(input, *this), gemm::piece_map(up, *this)},
                                          {result(d_input), result(d_up)},
                                          result(output),
                                          *this};
  gemm::dispatch_tile<gemm::E5m2, 3>(*this, [&](auto tag, auto of_a, auto slabs) {
    using T = gemm::TypeOf<decltype(tag)>;
    using A = gemm::TypeOf<decltype(of_a)>;
    if (input_is_slope) return gemm::launch<gemm::Backward<T, A, slabs.value, From::slope>>(*this, arguments, gpu);
    is_gated(activation) ? gemm::launch<gemm::Backward<T, A, 2, From::gate_and_up>>(*this, arguments, gpu)
                         : gemm::launch<gemm::Backward<T, T, 2, From::input>>(*this, arguments, gpu);
  });
}

}  // namespace engine::kernels
