// Disentangled attention with `wgmma`. Each product is a group of its own, and runs until a `wait` lets at most
// `pending` later ones run on. That also names the registers which the finished ones read or wrote.
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/disentangled/launch.cuh"

namespace engine::disentangled {
namespace {

namespace gmma = cute::SM90::GMMA;

template <class Half>
struct GroupProducts {
  using T = Half;
  static constexpr int kStages = 2;

  static __device__ __forceinline__ void publish_copies() {
    asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <int pending = 0, class... Registers>
  static __device__ __forceinline__ void wait(Registers&... registers) {
    cute::warpgroup_wait<pending>();
    (registers.pin(), ...);
  }

  static __device__ __forceinline__ void dots(Strip& into, Left& left, Tile& right, Range = {}) {
    start<gmma::Major::K, false>(into, left, right);
  }
  static __device__ __forceinline__ void add_dots(Strip& into, Left& left, Tile& right) {
    start<gmma::Major::K, true>(into, left, right);
  }
  static __device__ __forceinline__ void weighted(Strip& into, Left& left, Tile& right) {
    start<gmma::Major::MN, false>(into, left, right);
  }
  static __device__ __forceinline__ void add_weighted(Strip& into, Left& left, Tile& right) {
    start<gmma::Major::MN, true>(into, left, right);
  }

  template <gmma::Major major, bool adds>
  static __device__ __forceinline__ void start(Strip& into, Left& left, Tile& right) {
    using Instruction =
        std::conditional_t<std::is_same_v<T, bf16>, gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, major>,
                           gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, major>>;
    constexpr uint64_t kSwizzled128 = 1ull << 62, kEightRows = uint64_t(1024 / 16) << 32;
    constexpr int kStep = (major == gmma::Major::MN ? kSide * kRows : kSide) * sizeof(T) / 16;
    const uint32_t first = shared_address(&right) / 16;
    if (adds) into.pin();
    cute::warpgroup_arrive();
    UNROLLED(k, 4) {
      issue<Instruction>(into, left.fragments[0][k], kSwizzled128 | kEightRows | (first + k * kStep), adds || k,
                         std::make_index_sequence<32>{});
    }
    cute::warpgroup_commit_batch();
  }

  template <class Instruction, size_t... i>
  static __device__ __forceinline__ void issue(Strip& into, const Operand& left, uint64_t right, bool adds,
                                               std::index_sequence<i...>) {
    Instruction::fma(left.at[0], left.at[1], left.at[2], left.at[3], right, into[i]...,
                     adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
};

static_assert(kForwardBlocks * (sizeof(ForwardShared<bf16>) + 1024) <= 228 * 1024);
static_assert(kBackwardBlocks * (sizeof(BackwardShared<GroupProducts<bf16>>) + 1024) <= 228 * 1024);

}  // namespace
}  // namespace engine::disentangled

namespace engine::kernels {

void DisentangledForward::on_hopper(const Gpu& gpu) const {
  disentangled::run<disentangled::GroupProducts>(*this, gpu);
}
void DisentangledBackward::on_hopper(const Gpu& gpu) const {
  disentangled::run<disentangled::GroupProducts>(*this, gpu);
}

}  // namespace engine::kernels
