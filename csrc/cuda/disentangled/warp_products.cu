// Disentangled attention with `mma`, from sm_80 on. A warp multiplies only the fragments that it needs.
#include "cuda/disentangled/launch.cuh"

namespace engine::disentangled {
namespace {

template <class Half>
struct WarpProducts {
  using T = Half;
  static constexpr int kStages = 1;  // so that backward fits into the 99 KB of sm_86 and sm_89

  // What must come before `await_copies`, for the products to see the tiles.
  static __device__ __forceinline__ void publish_copies() {}

  template <int pending = 0, class... Registers>
  static __device__ __forceinline__ void wait(Registers&...) {}

  // into = left right^T. The fragments that are not `wanted` are left undefined.
  static __device__ __forceinline__ void dots(Strip& into, Left& left, Tile& right, Range wanted = {0, 4}) {
    into = {};
    add_dots(into, left, right, wanted);
  }
  static __device__ __forceinline__ void add_dots(Strip& into, Left& left, Tile& right, Range wanted = {0, 4}) {
    const uint32_t own = shared_address(&right.rows<T>().at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
    UNROLLED(c, 4) {
      if (!wanted.holds(c)) continue;
      UNROLLED(k, 4)
        add_product<T>(into.fragments[0][c], left.fragments[0][k], Operand::read<false>(fragment(own, c, k)));
    }
  }

  // into = left right
  static __device__ __forceinline__ void weighted(Strip& into, Left& left, Tile& right) {
    into = {};
    add_weighted(into, left, right);
  }
  static __device__ __forceinline__ void add_weighted(Strip& into, Left& left, Tile& right) {
    const uint32_t own = shared_address(&right.rows<T>().at(lane() % 16, lane() / 16));
    UNROLLED(k, 4)
      UNROLLED(c, 4)
        add_product<T>(into.fragments[0][c], left.fragments[0][k], Operand::read<true>(fragment(own, k, c)));
  }

  // From a lane's address in a tile's first fragment.
  static __device__ uint32_t fragment(uint32_t own, int row, int column) {
    return (own ^ 32 * column) + row * kSide * kRows * sizeof(T);
  }
};

static_assert(sizeof(BackwardShared<WarpProducts<bf16>>) <= 99 * 1024);

}  // namespace
}  // namespace engine::disentangled

namespace engine::kernels {

int64_t DisentangledBackward::scratch_bytes(const Gpu& gpu) const {
  using namespace disentangled;
  const AttentionProblem& problem = args.problem;
  const int64_t shares = args.d_relative ? 2 * parts_of(problem, kBackwardBlocks, gpu) * problem.heads : 0;
  return shares * 2 * problem.relative.distances.blocks * sizeof(StoredSums);
}

void DisentangledForward::on_cuda(const Gpu& gpu) const { disentangled::run<disentangled::WarpProducts>(*this, gpu); }
void DisentangledBackward::on_cuda(const Gpu& gpu) const { disentangled::run<disentangled::WarpProducts>(*this, gpu); }

}  // namespace engine::kernels
