// 64 x 64 matrices in the registers of a warpgroup, and their products on the tensor cores. Each of the four warps
// holds 16 rows.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/sm90/pipeline.cuh"
#include "cuda/unrolled.cuh"

namespace engine::sm90 {

struct Accumulator {
  float at[32];

  // Element i lies in row lane / 4 + 8 half(i) of the warp's, and in column 2 (lane % 4) + column(i).
  static constexpr __device__ int half(int i) { return i / 2 % 2; }
  static constexpr __device__ int column(int i) { return i / 4 * 8 + i % 2; }

  __device__ void clear() {
    UNROLLED(i, 32) at[i] = 0;
  }
  // Keeps the compiler from moving a use across the start or the end of a product that runs in the background.
  __device__ void pin() {
    UNROLLED(i, 32) asm volatile("" : "+f"(at[i])::"memory");
  }
};

// Sets to -infinity the scores that the band hides. `lead` is the place of column 0 less that of the warp's row 0.
__device__ __forceinline__ void hide_outside(const Band& band, int lead, Accumulator& scores) {
  const int own = lead + lane() % 4 * 2 - lane() / 4;
  const auto ahead = [](int i) { return Accumulator::column(i) - 8 * Accumulator::half(i); };
  if (lead - 15 < -band.left) {
    UNROLLED(i, 32) scores.at[i] = ahead(i) < -band.left - own ? -INFINITY : scores.at[i];
  }
  if (lead + kSide - 1 > band.right) {
    UNROLLED(i, 32) scores.at[i] = ahead(i) > band.right - own ? -INFINITY : scores.at[i];
  }
}

// The whole width of a head.
template <int count>
struct Strips {
  Accumulator strip[count];

  __device__ void clear() {
    UNROLLED(s, count) strip[s].clear();
  }
  __device__ void pin() {
    UNROLLED(s, count) strip[s].pin();
  }
};

// An Accumulator in pairs of half values, which is also what a product takes as its left side.
struct Operand {
  uint32_t at[16];

  __device__ void pin() {
    UNROLLED(i, 16) asm volatile("" : "+r"(at[i])::"memory");
  }
};

template <class T>
__device__ __forceinline__ uint32_t pair_of(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, cuda::bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ Operand rounded(const Accumulator& values, float upper_scale = 1, float lower_scale = 1) {
  Operand result;
  UNROLLED(i, 16) {
    const float scale = Accumulator::half(2 * i) ? lower_scale : upper_scale;
    result.at[i] = pair_of<T>(values.at[2 * i] * scale, values.at[2 * i + 1] * scale);
  }
  return result;
}

__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Products run in the background: begin, start some, commit them as a group, and wait until at most `pending` run.
__device__ __forceinline__ void begin_products() { cute::warpgroup_arrive(); }
__device__ __forceinline__ void commit_products() { cute::warpgroup_commit_batch(); }
template <int pending = 0, class... Results>
__device__ __forceinline__ void wait_products(Results&... results) {
  cute::warpgroup_wait<pending>();
  (results.pin(), ...);
}

namespace detail {

namespace gmma = cute::SM90::GMMA;

// The descriptor of the 16 columns, or the 16 rows, that step `k` of a product reads.
__device__ __forceinline__ uint64_t describe(const Tile& tile, bool by_rows, int k) {
  constexpr uint64_t kSwizzled128 = 1ull << 62, kEightRows = uint64_t(1024 / 16) << 32;
  return kSwizzled128 | kEightRows | (shared_address(&tile) / 16 + k * (by_rows ? 16 * 128 : 32) / 16);
}

template <class Instruction, size_t... i, class... Operands>
__device__ __forceinline__ void issue(Accumulator& into, bool add, std::index_sequence<i...>, Operands... operands) {
  Instruction::fma(operands..., into.at[i]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

template <class T, gmma::Major right_major>
__device__ __forceinline__ void multiply(Accumulator& into, const Operand& left, const Tile& right, bool add) {
  using Instruction =
      std::conditional_t<std::is_same_v<T, cuda::bf16>, gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, right_major>,
                         gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, right_major>>;
  UNROLLED(k, 4) {
    const uint32_t* a = left.at + 4 * k;
    issue<Instruction>(into, add || k, std::make_index_sequence<32>{}, a[0], a[1], a[2], a[3],
                       describe(right, right_major == gmma::Major::MN, k));
  }
}

template <class T, gmma::Major major>
__device__ __forceinline__ void multiply(Accumulator& into, const Tile& left, const Tile& right, bool add) {
  using Instruction = std::conditional_t<std::is_same_v<T, cuda::bf16>, gmma::MMA_64x64x16_F32BF16BF16_SS<major, major>,
                                         gmma::MMA_64x64x16_F32F16F16_SS<major, major>>;
  UNROLLED(k, 4) {
    issue<Instruction>(into, add || k, std::make_index_sequence<32>{}, describe(left, major == gmma::Major::MN, k),
                       describe(right, major == gmma::Major::MN, k));
  }
}

template <class T, size_t... i>
__device__ __forceinline__ void multiply_wide(Strips<2>& into, const Operand& left, const Tile (&right)[2],
                                              std::index_sequence<i...>) {
  using Instruction = std::conditional_t<std::is_same_v<T, cuda::bf16>,
                                         gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>,
                                         gmma::MMA_64x128x16_F32F16F16_RS<gmma::Major::K, gmma::Major::MN>>;
  constexpr uint64_t kNextStrip = sizeof(Tile) / 16 << 16;
  UNROLLED(k, 4) {
    const uint32_t* a = left.at + 4 * k;
    Instruction::fma(a[0], a[1], a[2], a[3], describe(right[0], true, k) + kNextStrip,
                     into.strip[i / 32].at[i % 32]...);
  }
}

}  // namespace detail

// into += left right
template <class T>
__device__ __forceinline__ void add_product(Accumulator& into, const Operand& left, const Tile& right) {
  detail::multiply<T, detail::gmma::Major::MN>(into, left, right, true);
}

template <class T>
__device__ __forceinline__ void add_product(Strips<1>& into, const Operand& left, const Tile (&right)[1]) {
  add_product<T>(into.strip[0], left, right[0]);
}
template <class T>
__device__ __forceinline__ void add_product(Strips<2>& into, const Operand& left, const Tile (&right)[2]) {
  detail::multiply_wide<T>(into, left, right, std::make_index_sequence<64>{});
}

// into = left right^T
template <class T, class Left, int strips>
__device__ __forceinline__ void row_dots(Accumulator& into, const Left& left, const Tile (&right)[strips]) {
  UNROLLED(s, strips) detail::multiply<T, detail::gmma::Major::K>(into, left[s], right[s], s > 0);
}

// into = left^T right, or into +=
template <class T>
__device__ __forceinline__ void column_dots(Accumulator& into, const Tile& left, const Tile& right, bool add) {
  detail::multiply<T, detail::gmma::Major::MN>(into, left, right, add);
}

// In all that follows, `warp` counts within the warpgroup, and a warp touches only its own part of a tile.

// Columns 16 k to 16 k + 15.
__device__ __forceinline__ void load_block(uint32_t* into, Tile& tile, int warp, int k, int lane = sm90::lane()) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"(shared_address(&tile.at(16 * warp + lane % 16, 2 * k + lane / 16)))
               : "memory");
}

// The whole width of a head, as the left side of `row_dots`.
template <int strips>
struct Operands {
  Operand strip[strips];

  __device__ const Operand& operator[](int s) const { return strip[s]; }
};

// The tiles as a left side. In registers they spare the products half their reading of shared memory.
template <bool in_registers, int strips>
__device__ __forceinline__ decltype(auto) held(Tile (&tiles)[strips], int warp) {
  if constexpr (in_registers) {
    Operands<strips> result;
    const int lane = lane_anew();
    UNROLLED(s, strips) {
      UNROLLED(k, 4) load_block(result.strip[s].at + 4 * k, tiles[s], warp, k, lane);
      result.strip[s].pin();
    }
    return result;
  } else {
    return tiles;
  }
}

// Two of a head's chunks of 8 columns, which are the upper and the lower rows of a warp's part of a transpose.
struct ChunkPair {
  int first, apart;

  __device__ int operator[](int half) const { return first + half * apart; }
};

template <int strips>
__device__ __forceinline__ Operand load_transposed(Tile (&tiles)[strips], ChunkPair chunks) {
  const int lane = lane_anew(), chunk = chunks[lane / 8 % 2];
  Tile& tile = tiles[strips > 1 ? chunk / 8 : 0];
  Operand result;
  UNROLLED(k, 4) {
    uint32_t* a = result.at + 4 * k;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(shared_address(&tile.at(16 * k + lane / 16 * 8 + lane % 8, chunk % 8)))
                 : "memory");
  }
  return result;
}

__device__ __forceinline__ void store_operand(const Operand& values, Tile& tile, int warp, int lane = sm90::lane()) {
  UNROLLED(k, 4) {
    const uint32_t* a = values.at + 4 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(&tile.at(16 * warp + lane % 16, 2 * k + lane / 16))),
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
                 : "memory");
  }
}

// The sums of columns 2 lane and 2 lane + 1 over the warp's rows. At each step two lanes trade halves of what they
// hold.
__device__ __forceinline__ float2 column_sums(const Accumulator& values) {
  float sums[16];
  UNROLLED(i, 16) sums[i] = values.at[i / 2 * 4 + i % 2] + values.at[i / 2 * 4 + i % 2 + 2];
  UNROLLED(step, 3) {
    const int kept = 8 >> step;
    const bool upper = lane() & 2 * kept;
    UNROLLED(i, 8) {
      if (i >= kept) continue;
      const float low = sums[i], high = sums[i + kept];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(cuda::kWholeWarp, upper ? low : high, 2 * kept);
    }
  }
  return {sums[0], sums[1]};
}

}  // namespace engine::sm90
