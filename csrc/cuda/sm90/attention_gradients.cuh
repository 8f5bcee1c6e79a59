// What the backward kernels share. Where a warpgroup owns 64 keys, its scores are transposed, [keys, queries], so
// that the probabilities and dS go from registers straight into the products for dV and dK.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/angles.cuh"
#include "cuda/sm90/attention_dropout.cuh"
#include "cuda/sm90/attention_results.cuh"

namespace engine::sm90 {

// Those of a thread's two rows.
struct Positions {
  int of_half[2];
};

struct GradientParameters {
  TileSource qkv, d_output;
  kernels::AttentionBackward args;
  Work work;
  cuda::Angles angles;

  static GradientParameters of(const kernels::HopperAttentionBackward& call, const Work& work) {
    const kernels::AttentionProblem& problem = call.args.problem;
    return {qkv_tiles(problem), tiles_of(problem, call.args.d_output), call.args, work,
            cuda::Angles::of(call.rotary, true)};
  }

  // This head's columns of d_qkv, from the sequence's token `row` on. `part` is 0, 1 or 2 for Q, K or V.
  template <class T>
  __device__ __forceinline__ Window<T, Fp8Format::e5m2> gradient_rows(const Item& item, int row, int part,
                                                                      const OwnRows& own_rows) const {
    const kernels::AttentionProblem& problem = args.problem;
    const int column = (part * problem.heads + item.head) * problem.head_size;
    return {args.d_qkv, own_rows,          3 * problem.q_width(), item.first_token + row,
            column,     item.length - row, problem.head_size};
  }

  __device__ __forceinline__ int position_of(const Item& item, int row) const {
    const int32_t* positions = angles.rotary.positions;
    return positions ? __ldg(positions + item.first_token + min(row, item.length - 1)) : row;
  }

  // `row` is the warp's first.
  __device__ __forceinline__ Positions positions_of(const Item& item, int row) const {
    return {{position_of(item, row + lane() / 4), position_of(item, row + lane() / 4 + 8)}};
  }

  // For a warp's 16 rows of dQ or dK.
  template <int strips>
  __device__ __forceinline__ void rotate_back(const Positions& positions, Strips<strips>& sums) const {
    if (!angles.rotary.theta) return;
    angles.with_head_size<strips == 1 ? 16 : 2 * kSide, strips * kSide>([&](auto head_size) {
      angles.rotate<head_size.value, head_size.value>(positions.of_half,
                                                      [&](int i) -> float& { return sums.strip[i / 32].at[i % 32]; });
    });
  }

  // Writes a warp's 16 rows of dQ, dK or dV from its sums, which lack the scales and the rotation.
  template <class T, int part, int strips>
  __device__ __forceinline__ void write_gradient(const Item& item, int row, Strips<strips>& sums,
                                                 const OwnRows& own_rows, Tile& staging, int warp) const {
    if (part < 2 && angles.rotary.theta) rotate_back(positions_of(item, row), sums);
    const float scale = args.problem.dropout.scale * (part < 2 ? args.problem.scale : 1);
    UNROLLED(s, strips)
      write_rows(rounded<T>(sums.strip[s], scale, scale), staging, warp, s,
                 gradient_rows<T>(item, row, part, own_rows));
  }
};

// A number for each query of a tile, in the order in which the threads of a key owner read them.
class alignas(16) ByQuery {
 public:
  // Those of a thread's columns.
  struct Own {
    float values[16];

    __device__ float of_element(int i) const { return values[i / 4 * 2 + i % 2]; }
  };

  __device__ float& operator[](int query) { return values_[(query & 49) | (query & 6) << 1 | (query & 8) >> 2]; }

  __device__ __forceinline__ Own own() const {
    Own own;
    UNROLLED(i, 4) {
      float* into = own.values + 4 * i;
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(into[0]), "=f"(into[1]), "=f"(into[2]), "=f"(into[3])
                   : "r"(shared_address(values_ + 16 * i + lane() % 4 * 4))
                   : "memory");
    }
    return own;
  }

 private:
  float values_[kSide];
};

struct Statistics {
  ByQuery log_sum_exp;  // to base 2; +infinity past the end, which zeroes the probabilities
  ByQuery row_dot;      // dO . O, without dropout's scale
};

// The dot products of the matching rows of two tiles, for rows 16 `group` + lane / 4 and 8 more: the diagonal of a
// product, which takes an eighth of the instructions that the sums would. Only lanes with lane / 8 == lane % 4 get
// them.
template <class T, int strips>
__device__ __forceinline__ float2 matching_dots(Tile (&left)[strips], Tile (&right)[strips], int group) {
  using Product = std::conditional_t<std::is_same_v<T, cuda::bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                     cute::SM80_16x8x16_F32F16F16F32_TN>;
  float sums[2][4] = {};
  UNROLLED(k, 4 * strips) {
    uint32_t a[4], b[4];
    load_block(a, left[k / 4], group, k % 4), load_block(b, right[k / 4], group, k % 4);
    UNROLLED(half, 2) {
      float* s = sums[half];
      Product::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], b[half], b[half + 2], s[0], s[1], s[2], s[3]);
    }
  }
  return lane() & 4 ? make_float2(sums[0][1], sums[1][3]) : make_float2(sums[0][0], sums[1][2]);
}

// Scores become probabilities.
__device__ __forceinline__ void exponentiate(Accumulator& scores, float scale, const ByQuery::Own& log_sum_exp) {
  UNROLLED(i, 32) scores.at[i] = exp2_fast(fmaf(scores.at[i], scale * kLog2e, -log_sum_exp.of_element(i)));
}

// Probabilities become the weights that dropout left, and the weights' gradient becomes dS. Both lack dropout's scale.
template <bool drops>
__device__ __forceinline__ void differentiate_softmax(Accumulator& probabilities, Accumulator& gradient,
                                                      const ByQuery::Own& row_dot, const KeyRowsMask::Drawn& drawn) {
  if constexpr (drops) {
    const KeyRowsMask mask(drawn);
    UNROLLED(bit, 32) {
      const int i = KeyRowsMask::element_of(bit);
      const float probability = probabilities.at[i];
      probabilities.at[i] = mask.keeps(bit) ? probability : 0.f;
      gradient.at[i] = fmaf(probabilities.at[i], gradient.at[i], -probability * row_dot.of_element(i));
    }
  } else {
    UNROLLED(i, 32) gradient.at[i] = probabilities.at[i] * (gradient.at[i] - row_dot.of_element(i));
  }
}

// The biases of a thread's two keys. `key` is the warp's first.
class KeyBias {
 public:
  __device__ KeyBias(const kernels::AttentionProblem& problem, const Item& item, int key, int lane = lane_anew())
      : values_{key_bias(problem, item, key + lane / 4), key_bias(problem, item, key + lane / 4 + 8)},
        any_(__any_sync(cuda::kWholeWarp, values_[0] != 0 || values_[1] != 0)) {}

  __device__ __forceinline__ void add_to(Accumulator& scores) const {
    if (!any_) return;
    UNROLLED(i, 32) scores.at[i] += values_[Accumulator::half(i)];
  }

 private:
  float values_[2];
  bool any_;
};

// Blocks add to one sum in global memory in a fixed order, by counting those that are through. A wait on such a count
// must end in a vote: otherwise ptxas takes the warp for divergent, and keeps nothing in uniform registers.
__device__ __forceinline__ int read_count(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}
__device__ __forceinline__ void raise_count(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

}  // namespace engine::sm90
