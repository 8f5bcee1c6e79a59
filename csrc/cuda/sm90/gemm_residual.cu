// The epilogue that adds a product to an fp32 residual, which arrives while the other warpgroup has the tensor cores.
// cuBLASLt reads it after the products, and so takes half as long again.
#include "cuda/sm90/gemm_fp8.cuh"

namespace engine::sm90::gemm {

// To the copy engine, an fp32 value is two columns.
struct ResidualArguments {
  CUtensorMap residual, output;
};

template <class T, class A>
struct Residual {
  static constexpr int kSlabs = 2;
  static constexpr bool kStartsSums = false;
  using Stage = gemm::Stage<A, kSlabs, Major::K>;
  using Arguments = ResidualArguments;

  // A piece is half as wide in fp32. Those of a slab have a slot each, so the slab is the phase of a slot's barrier.
  static constexpr int kPieceColumns = kBoxColumns / 2, kAcross = kTileColumns / kPieceColumns;
  struct Shared {
    Piece<T> slots[kWarps][kAcross];
    uint64_t arrived[kWarps][kAcross];

    __device__ void initialize() {
      for (int i = 0; i < kWarps * kAcross; ++i) Barrier::init(&arrived[i / kAcross][i % kAcross], 1);
    }
  };

  const Arguments& arguments;
  Shared& shared;
  int warp;

  // The first slab comes into the slots. Prefetching the second would hold up the products' loads.
  __device__ __forceinline__ void start(Corner tile, Accumulators<kSlabs>&) const {
    await_stores<0>();
    if (cute::elect_one_sync()) {
      UNROLLED(slot, kAcross) load(tile, 0, slot);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(Corner tile, const Accumulators<kSlabs>& sums) const {
    UNROLLED(piece, kSlabs * kAcross) {
      const int slab = piece / kAcross, slot = piece % kAcross;
      Barrier::wait(&shared.arrived[warp][slot], slab);
      add(shared.slots[warp][slot], &sums[slab][slot * kPieceColumns / 2]);
      start_stores([&] { shared.slots[warp][slot].store(arguments.output, corner(tile, slab, slot)); });
      if (piece == 0 || piece > kAcross) continue;
      await_stores<1>();
      if (cute::elect_one_sync()) load(tile, 1, piece - 1);
      __syncwarp();
    }
  }

  __device__ __forceinline__ Corner corner(Corner tile, int slab, int slot) const {
    return {corner_of<kSlabs>(tile, slab, warp).row, 2 * (tile.column + slot * kPieceColumns)};
  }

  __device__ __forceinline__ void load(Corner tile, int slab, int slot) const {
    Barrier::arrive_and_expect_tx(&shared.arrived[warp][slot], sizeof(Piece<T>));
    shared.slots[warp][slot].load(arguments.residual, corner(tile, slab, slot), &shared.arrived[warp][slot]);
  }

  static __device__ __forceinline__ void add(Piece<T>& piece, const float* sums) {
    float2 before[kPieceColumns / 4];
    UNROLLED(i, kPieceColumns / 4) before[i] = piece.fp32_pair(i);
    UNROLLED(i, kPieceColumns / 4) piece.fp32_pair(i) = {before[i].x + sums[2 * i], before[i].y + sums[2 * i + 1]};
  }
};

}  // namespace engine::sm90::gemm

namespace engine::kernels {

void GemmResidual::on_cuda(const Gpu& gpu) const {
  using namespace sm90::gemm;
  const auto map = [&](const float* data) {
    return sm90::matrix_map(data, rows, 2ll * columns, 2ll * columns, kPieceRows);
  };
  const ResidualArguments arguments{map(residual), map(output)};
  if (is_fp8()) return launch<Residual<bf16, E4m3>>(*this, arguments, gpu);  // no value has a half type
  dispatch_half(
      type, [&](auto tag) { launch<Residual<TypeOf<decltype(tag)>, TypeOf<decltype(tag)>>>(*this, arguments, gpu); });
}

}  // namespace engine::kernels
