// The scores of one tile, which forward and both halves of backward make alike.
#pragma once

#include "cuda/disentangled/skew.cuh"

namespace engine::disentangled {

// The two blocks of positions that a tile meets.
struct Blocks {
  Tile &earlier, &later;
};

// Makes content x content plus the rows' position term. The columns' term is left in `window`, to be added after a
// barrier. `meanwhile` runs while the first products do.
template <class Products, class Meanwhile, class T = typename Products::T>
__device__ __forceinline__ void find_scores(Strip& scores, Left& own, Tile& others, const Blocks& own_positions,
                                            const Blocks& other_positions, Window<T>& window, int warp,
                                            const Meanwhile& meanwhile) {
  const int of_rows = Window<T>::first_fragment(true, warp), of_columns = Window<T>::first_fragment(false, warp);
  Strip first, second;
  Products::dots(first, own, own_positions.earlier, {of_rows, 4});
  Products::dots(second, own, own_positions.later, {0, of_rows + 1});
  Left other = Left::read(others, warp);
  meanwhile();
  Products::template wait<1>(first);
  window.template write<true, false>(first, warp);
  Products::dots(first, other, other_positions.earlier, {of_columns, 4});
  Products::template wait<1>(second);
  window.template write<true, true>(second, warp);
  __syncwarp();
  window.read_rows(scores, warp);
  __syncwarp();
  Products::add_dots(scores, own, others);
  Products::template wait<1>(first);
  window.template write<false, false>(first, warp);
  Products::dots(first, other, other_positions.later, {0, of_columns + 1});
  Products::wait(first, scores, other);
  window.template write<false, true>(first, warp);
}

// The mask, and the end of the sequence.
template <bool of_keys>
class Masking {
 public:
  // `row` is the warp's first.
  __device__ Masking(const Item& item, int row)
      : item_(item), row_(row + lane() / 4), own_{item.bias_of(row_), item.bias_of(row_ + 8)} {}

  // By the whole block, before a barrier: the biases of the columns from `column` on, where `apply` will read them.
  __device__ __forceinline__ void fetch(ByColumn& others, int column) const {
    if (acts_at(column) && threadIdx.x < kRows) others.values[threadIdx.x] = item_.bias_of(column + threadIdx.x);
  }

  __device__ __forceinline__ void apply(Strip& scores, const ByColumn& others, int column) const {
    const int length = item_.span.length;
    if (!acts_at(column)) return;
    UNROLLED(i, 32) scores[i] += of_keys ? own_[Strip::half(i)] : others.of_element(i);
    if (!has_mask()) return;
    UNROLLED(i, 32) {
      const int key = of_keys ? row_ + 8 * Strip::half(i) : column + lane() % 4 * 2 + Strip::column(i);
      if (is_query_masked(others, i) && key < length) scores[i] = 0;
    }
  }

  // A masked query's scores are constants.
  __device__ __forceinline__ void apply_to_gradient(Strip& d_scores, const ByColumn& others) const {
    if (!has_mask()) return;
    UNROLLED(i, 32) d_scores[i] = is_query_masked(others, i) ? 0.f : d_scores[i];
  }

 private:
  __device__ bool has_mask() const { return item_.problem.bias.values.data; }
  __device__ bool acts_at(int column) const {
    return has_mask() || (of_keys ? kRows * item_.tile : column) + kRows > item_.span.length;
  }
  __device__ bool is_query_masked(const ByColumn& others, int i) const {
    return (of_keys ? others.of_element(i) : own_[Strip::half(i)]) == -INFINITY;
  }

  const Item& item_;
  int row_;
  float own_[2];
};

}  // namespace engine::disentangled
