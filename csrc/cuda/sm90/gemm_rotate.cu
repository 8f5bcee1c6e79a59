// The epilogue of the QKV product under rotary positions. A tile holds whole heads, of Q and K or of V.
#include "cuda/angles.cuh"
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

struct RotateArguments {
  CUtensorMap output, unnormed;
  kernels::GemmRotate gemm;
  Angles angles;
};

template <class T, class A, int slabs, bool norms>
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
    if (tile.column >= int(arguments.gemm.shape.qk_width())) return shared.write(sums, arguments.output, tile, warp);
    const Angles& angles = arguments.angles;
    // Four lanes share their rows, and each looks up those of one slab.
    const int row = first_of_thread(tile).row + threadIdx.x % 4 * kSlabRows;
    int found[2];
    UNROLLED(half, 2) {
      found[half] = angles.rotary.position(arguments.gemm.sequences, min(row + 8 * half, arguments.gemm.rows - 1));
    }
    angles.with_head_size<norms ? 64 : 16, kTileColumns>([&](auto head_size) {
      UNROLLED(slab, slabs) {
        const int positions[] = {__shfl_sync(kWholeWarp, found[0], slab, 4),
                                 __shfl_sync(kWholeWarp, found[1], slab, 4)};
        PieceSums values[kStrips];
        UNROLLED(strip, kStrips) copy_piece(sums, strip * slabs + slab, values[strip]);
        const auto element = [&](int i) -> float& { return values[i / 32][i / kPack % kPiecePacks][i % kPack]; };
        const auto write = [&](const CUtensorMap& map) {
          UNROLLED(strip, kStrips)
            shared.write(values[strip], strip, map, corner_of<slabs>(tile, strip * slabs + slab, warp), warp);
        };
        if constexpr (norms) {
          if (arguments.gemm.unnormed.data) write(arguments.unnormed);
          norm_heads<head_size.value>(tile.column, element);
        }
        angles.rotate<head_size.value, kTileColumns>(positions, element);
        write(arguments.output);
      }
    });
  }

  // `element` is as for `Angles::rotate`.
  template <int head_size, class Element>
  __device__ __forceinline__ void norm_heads(int column, const Element& element) const {
    const kernels::QkNorm& norm = arguments.gemm.norm;
    UNROLLED(head, kTileColumns / head_size) {
      const int first = head * head_size / 2;
      const bool of_k = column + head * head_size >= int(arguments.gemm.shape.q_width());
      const float2* scales = reinterpret_cast<const float2*>(norm.scales + of_k * head_size) + threadIdx.x % 4;
      float inverse[2] = {};
      UNROLLED(i, head_size / 2) inverse[i / 2 % 2] = fmaf(element(first + i), element(first + i), inverse[i / 2 % 2]);
      UNROLLED(half, 2) inverse[half] = rsqrtf(cuda::warp_sum<4>(inverse[half]) * (1.f / head_size) + norm.epsilon);
      UNROLLED(j, head_size / 8) {
        const float2 pair = scales[4 * j];
        UNROLLED(i, 4) element(first + 4 * j + i) *= inverse[i / 2] * (i % 2 ? pair.y : pair.x);
      }
    }
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void GemmRotate::on_cuda(const Gpu& gpu) const {
  using namespace sm90::gemm;
  const RotateArguments arguments{piece_map(output, *this),
                                  sm90::matrix_map(unnormed.data, rows, shape.qk_width(), unnormed.stride, kPieceRows),
                                  *this, cuda::Angles::of(rotary, false)};
  dispatch_tile<E4m3>(*this, [&](auto tag, auto of_a, auto slabs) {
    cuda::dispatch_flag(norm.scales, [&](auto norms) {
      launch<Rotated<TypeOf<decltype(tag)>, TypeOf<decltype(of_a)>, slabs.value, norms.value>>(*this, arguments, gpu);
    });
  });
}

}  // namespace engine::kernels
