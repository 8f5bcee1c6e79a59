#include "cuda/sm90/gemm_pieces.cuh"

namespace engine::kernels {
namespace {

using namespace cuda;
using namespace cuda::sm90;
using namespace cuda::sm90::gemm;

struct BackwardArguments {
  CUtensorMap output, kept, recomputed;
  GemmActivateBackward gemm;
};

// A thread's sums for a strip: element 2j + c belongs to column 8j + 2 (lane % 4) + c.
using StripSums = float[kBoxColumns / 4];

// Lanes 2 * half apart trade halves of their first 2 * half sums, and each adds up the half that it kept.
template <int half>
__device__ __forceinline__ void fold(StripSums& sums) {
  const bool upper = threadIdx.x & 2 * half;
#pragma unroll
  for (int i = 0; i < half; ++i) {
    const float low = sums[i], high = sums[i + half];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, 2 * half);
  }
}

template <class T>
class Backward {
 public:
  static constexpr Major kWeightMajor = Major::MN;
  static constexpr bool kStartsSums = false;
  using Arguments = BackwardArguments;

  static constexpr int kSlots = 2;
  static_assert(kPieces % kSlots == 0, "every tile must start on the first slot");
  struct Shared {
    struct Buffers {
      Piece kept[kSlots], output, recomputed;
    } of_warp[kGroups * kGroupWarps];
    float2 sums[kGroups][kGroupWarps][32];
    uint64_t arrived[kGroups * kGroupWarps][kSlots];
  };

  static __device__ void initialize(Shared& shared) {
    for (auto& of_warp : shared.arrived) {
      for (uint64_t& barrier : of_warp) Barrier::init(&barrier, 1);
    }
  }

  __device__ Backward(const Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  // The kept values come while the products run: into the slots, and the rest as far as the L2 cache.
  __device__ __forceinline__ void start(Tile tile, Accumulators&) const {
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int piece = 0; piece < kSlots; ++piece) load(tile, piece);
#pragma unroll
      for (int piece = kSlots; piece < kPieces; ++piece) {
        const Tile corner = corner_of(tile, piece, warp_);
        cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&arguments_.kept, corner.column, corner.row);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(Tile tile, const Accumulators& sums) {
    if (arguments_.gemm.kept_is_slope) {
      scale(tile, sums, [](float slope) { return math::Point<float>{0, slope}; }, false);
    } else {
      with_curve<float, Family::plain, math::Accuracy::half>(
          arguments_.gemm.activation, [&](auto curve) { scale(tile, sums, curve, arguments_.gemm.recomputed); });
    }
    rounds_ += kPieces / kSlots;
  }

 private:
  __device__ __forceinline__ void load(Tile tile, int piece) const {
    const int slot = piece % kSlots;
    shared_.of_warp[warp_].kept[slot].load(arguments_.kept, corner_of(tile, piece, warp_),
                                           &shared_.arrived[warp_][slot]);
  }

  template <class Curve>
  __device__ __forceinline__ void scale(Tile tile, const Accumulators& sums, Curve curve, bool recompute) const {
    auto& buffers = shared_.of_warp[warp_];
    StripSums strip_sums;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      Barrier::wait(&shared_.arrived[warp_][piece % kSlots], (rounds_ + piece / kSlots) % 2);
#pragma unroll
      for (int pack = 0; pack < kPiecePacks; ++pack) {
        const Pack<T> kept = buffers.kept[piece % kSlots].template read<T>(pack);
        float values[kPack], gradients[kPack];
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const math::Point<float> point = curve(float(kept.at[i]));
          values[i] = point.value, gradients[i] = sums_of(sums, piece, pack)[i] * point.slope;
          float& sum = strip_sums[4 * pack + i / 4 * 2 + i % 2];
          sum = piece % kSlabs == 0 && i % 4 < 2 ? gradients[i] : sum + gradients[i];
        }
        if (pack == 0) await_stores<0>();
        buffers.output.write(pack, narrow<T>(gradients));
        if (recompute) buffers.recomputed.write(pack, narrow<T>(values));
      }
      start_copies([&] {
        buffers.output.store(arguments_.output, corner_of(tile, piece, warp_));
        if (recompute) buffers.recomputed.store(arguments_.recomputed, corner_of(tile, piece, warp_));
        if (piece + kSlots < kPieces) load(tile, piece + kSlots);
      });
      if (piece % kSlabs == kSlabs - 1 && arguments_.gemm.partials) {
        store_sums(strip_sums, {tile.row, corner_of(tile, piece, warp_).column});
      }
    }
  }

  // Rows past the end need no check: they were loaded as zeros.
  __device__ __forceinline__ void store_sums(StripSums& sums, Tile strip) const {
    fold<8>(sums), fold<4>(sums), fold<2>(sums);  // leaves columns 2 lane and 2 lane + 1
    const int group = warp_ / kGroupWarps, lane = threadIdx.x % 32, column = strip.column + 2 * lane;
    auto& of_warp = shared_.sums[group];
    NamedBarrier::sync(kGroupThreads, kEpilogueBarrier + group);
    of_warp[warp_ % kGroupWarps][lane] = {sums[0], sums[1]};
    NamedBarrier::sync(kGroupThreads, kEpilogueBarrier + group);
    const GemmActivateBackward& gemm = arguments_.gemm;
    if (warp_ % kGroupWarps == 0 && column < gemm.columns && strip.row < gemm.rows) {
      float2 total{};
#pragma unroll
      for (const auto& part : of_warp) total.x += part[lane].x, total.y += part[lane].y;
      *reinterpret_cast<float2*>(gemm.partials + int64_t(strip.row / kTileRows) * gemm.columns + column) = total;
    }
    __syncwarp();
  }

  const Arguments& arguments_;
  Shared& shared_;
  int warp_;
  uint32_t rounds_ = 0;  // how often each slot has been filled before this tile
};

}  // namespace

void GemmActivateBackward::on_cuda(const Gpu& gpu) const {
  const BackwardArguments arguments{piece_map(output, *this), piece_map(kept, *this), piece_map(recomputed, *this),
                                    *this};
  launch<Backward>(*this, arguments, gpu);
}

}  // namespace engine::kernels
