// The epilogue of the QKV product under rotary positions. A tile holds whole heads, of Q and K or of V.
#include "cuda/sm90/angles.cuh"
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

struct RotateArguments {
  CUtensorMap output;
  kernels::GemmRotate gemm;
  Angles angles;
};

template <class T, class A, int slabs>
struct Rotated {
  static constexpr int kSlabs = slabs;
  static constexpr bool kStartsSums = true;
  using Stage = gemm::Stage<A, slabs, Major::K>;
  using Arguments = RotateArguments;
  using Shared = OutputPieces<T>;

  const Arguments& arguments;
  Shared& shared;
  int warp;

  __device__ __forceinline__ void start(Corner tile, Accumulators<slabs>& sums) const {
    start_from_bias<T>(arguments.gemm.bias, arguments.gemm.columns, tile, sums);
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<slabs>& sums) const {
    if (tile.column >= arguments.gemm.qk_width) return shared.write(sums, arguments.output, tile, warp);
    const Angles& angles = arguments.angles;
    // Four lanes share their rows, and each looks up those of one slab.
    const int row = first_of_thread(tile).row + threadIdx.x % 4 * kSlabRows;
    int found[2];
    UNROLLED(half, 2) {
      found[half] = angles.rotary.position(arguments.gemm.sequences, min(row + 8 * half, arguments.gemm.rows - 1));
    }
    angles.with_head_size<16, kTileColumns>([&](auto head_size) {
      UNROLLED(slab, slabs) {
        const int positions[] = {__shfl_sync(kWholeWarp, found[0], slab, 4),
                                 __shfl_sync(kWholeWarp, found[1], slab, 4)};
        PieceSums values[kStrips];
        UNROLLED(strip, kStrips) copy_piece(sums, strip * slabs + slab, values[strip]);
        angles.rotate<head_size.value, kTileColumns>(
            positions, [&](int i) -> float& { return values[i / 32][i / kPack % kPiecePacks][i % kPack]; });
        UNROLLED(strip, kStrips) {
          shared.write(values[strip], strip, arguments.output, corner_of<slabs>(tile, strip * slabs + slab, warp),
                       warp);
        }
      }
    });
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void GemmRotate::on_cuda(const Gpu& gpu) const {
  using namespace sm90::gemm;
  const RotateArguments arguments{piece_map(output, *this), *this, sm90::Angles::of(rotary, false)};
  dispatch_tile<E4m3>(*this, [&](auto tag, auto of_a, auto slabs) {
    launch<Rotated<TypeOf<decltype(tag)>, TypeOf<decltype(of_a)>, slabs.value>>(*this, arguments, gpu);
  });
}

}  // namespace engine::kernels
