// What the three attention kernels share. A block keeps a run of one head's rows in registers, and walks through the
// columns that the band lets them see. The rows are queries and the columns keys, or the other way round.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/mma/rows.cuh"
#include "kernels/mma_attention.h"

namespace engine::mma {

using kernels::AttentionProblem;

constexpr float kLog2e = 1.44269504089f;

// Without copies in the background a second stage is of no use, and its room lets more blocks share 64 KB.
HOST_DEVICE constexpr int stages_for(int architecture) { return architecture >= 80 ? 2 : 1; }

// A warp keeps 16 `m` rows of `width` values, and multiplies them with 16 `n` columns at a time.
template <class Half, int width, int m, int n>
struct Tiling {
  using T = Half;
  using Rows = SharedRows<T, width>;
  static constexpr int kWidth = width, kM = m, kN = n, kWarpRows = kSide * m, kRunLength = kWarps * kWarpRows;
  static constexpr int kStageColumns = width > 64 ? 32 : 64;
  static_assert(kStageColumns % (kSide * n) == 0);

  using Kept = Operand[m][width / kSide];
  using Scores = Sums[m][n];
  using Results = Sums[m][width / kSide];

  // The `kept` matrices of the run come in by way of the last stage, and of the rows after it.
  static constexpr HOST_DEVICE int first_kept_row(int stages) { return (stages - 1) * 2 * kStageColumns; }
  static constexpr int shared_bytes(int kept, int stages) {
    return (first_kept_row(stages) + std::max(2 * kStageColumns, kept * kRunLength)) * width * sizeof(T);
  }
};

// Numbers the runs of a batch, for a grid with one block for each head of each.
struct Runs {
  int per_sequence;  // 0 where most sequences have far fewer than the longest, and a block searches for its own
  int64_t count;

  static Runs of(const kernels::Sequences& sequences, int run_length) {
    const int64_t of_longest = ceil_div(sequences.max_length, run_length);
    const int64_t packed = sequences.tokens / run_length + sequences.count;
    if (!sequences.offsets || sequences.count * of_longest <= packed)
      return {int(of_longest), sequences.count * of_longest};
    return {0, packed};
  }
};

// A block's work. It has none where `first_row` is past the end of the sequence.
struct Item {
  int sequence, head, first_row;
  kernels::Span span;

  __device__ Item(const AttentionProblem& problem, const Runs& runs, int run_length)
      : head(blockIdx.x % problem.heads) {
    const kernels::Sequences& all = problem.sequences;
    const int run = blockIdx.x / problem.heads;
    const auto first_run = [&](int i) {
      return runs.per_sequence ? i * runs.per_sequence : all[i].first / run_length + i;
    };
    sequence = runs.per_sequence ? run / runs.per_sequence : 0;
    for (int candidates = runs.per_sequence ? 1 : all.count; candidates > 1; candidates -= candidates / 2) {
      if (first_run(sequence + candidates / 2) <= run) sequence += candidates / 2;
    }
    span = all[sequence];
    first_row = run < first_run(sequence) ? span.length : (run - first_run(sequence)) * run_length;
  }

  __device__ HeadRows rows_of(const void* tensor, int heads, int head_size, int which) const {
    return {tensor, heads, head_size, which, span.first, span.length};
  }
  // `part` is 0, 1 or 2 for Q, K or V.
  __device__ HeadRows qkv(const AttentionProblem& p, int part) const {
    const int which = part == 0 ? head : part == 1 ? p.key_head(head) : p.value_head(head);
    return rows_of(p.qkv, p.qkv_heads(), p.head_size, which);
  }
  __device__ HeadRows like_output(const AttentionProblem& p, const void* tensor) const {
    return rows_of(tensor, p.heads, p.head_size, head);
  }
  // Where the sequence starts in a [heads, tokens].
  __device__ int64_t first_statistic(const AttentionProblem& p) const {
    return int64_t(head) * p.sequences.tokens + span.first;
  }

  // In the units of the unscaled scores.
  __device__ float key_bias(const AttentionProblem& p, int key) const {
    if (key >= span.length) return 0;
    return kernels::masked_or(read(p.bias.values, p.bias.row(sequence, head, 0) + key * p.bias.key_stride)) / p.scale;
  }
};

// Some columns in shared memory: a row of each of two matrices for each, and up to two numbers.
template <class Tiling>
struct Columns {
  int first;  // in the sequence
  typename Tiling::Rows of[2];
  float* numbers[2];

  __device__ Columns from(int column) const {
    return {first + column, {of[0].from(column), of[1].from(column)}, {numbers[0] + column, numbers[1] + column}};
  }
  // The number of each of a thread's elements in fragment `c`.
  __device__ Sums spread(int which, int c) const {
    const float2* own = reinterpret_cast<const float2*>(numbers[which] + kSide * c) + lane() % 4;
    const float2 low = own[0], high = own[4];
    return {{low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y}};
  }
};

template <class Tiling, bool keys_are_rows>
class Walk {
#ifdef __CUDA_ARCH__
  static constexpr int kStages = stages_for(__CUDA_ARCH__ / 10);
#else
  static constexpr int kStages = 1;
#endif
  static constexpr int kM = Tiling::kM, kN = Tiling::kN, kColumns = Tiling::kStageColumns;

 public:
  using Rows = typename Tiling::Rows;

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // a shuffle tells the compiler that it is uniform
  const int first_row;                                            // of the warp

  __device__ Walk(const AttentionProblem& problem, const Item& item)
      : first_row(item.first_row + warp * Tiling::kWarpRows),
        problem_(problem),
        item_(item),
        band_(keys_are_rows ? problem.band.transposed() : problem.band),
        seed_(problem.dropout.key ? *problem.dropout.key : 0) {}

  // In the sequence, of element `i` of fragment `r`.
  __device__ int row(int r, int i) const { return first_row + kSide * r + lane() / 4 + Sums::row_of(i); }

  // Reads the warp's rows of each of `sources` into `kept`. Then calls `visit(Columns)` for all columns that those rows
  // see, with their rows of `walked`. `load_numbers(Columns)` is called by one thread for each column.
  template <int count, class LoadNumbers, class Visit>
  __device__ __forceinline__ void run(const HeadRows (&sources)[count], typename Tiling::Kept (&kept)[count],
                                      const HeadRows (&walked)[2], LoadNumbers&& load_numbers, Visit&& visit) {
    const int length = item_.span.length;
    const Range all = band_.keys_of(item_.first_row, Tiling::kRunLength, length).aligned(kSide);
    const Range own = first_row < length ? band_.keys_of(first_row, Tiling::kWarpRows, length) : Range{0, 0};
    const auto load = [&](const Columns<Tiling>& into) {
      UNROLLED(i, 2) into.of[i].template load<kColumns>(walked[i], into.first);
      if (threadIdx.x < kColumns) load_numbers(into.from(threadIdx.x));
    };
    const Rows arriving = memory().from(Tiling::first_kept_row(kStages));
    UNROLLED(i, count)
      arriving.from(i * Tiling::kRunLength).template load<Tiling::kRunLength>(sources[i], item_.first_row);
    if (kStages > 1) load(stage(0, all.begin));
    await_copies();
    UNROLLED(i, count) arriving.from(i * Tiling::kRunLength + warp * Tiling::kWarpRows).read(kept[i]);

#pragma unroll 1
    for (int first = all.begin, slot = 0; first < all.end; first += kColumns, slot = kStages - 1 - slot) {
      await_copies();
      if (kStages == 1) load(stage(0, first)), await_copies();
      if (kStages > 1 && first + kColumns < all.end) load(stage(1 - slot, first + kColumns));
      if (first >= own.end || first + kColumns <= own.begin) continue;
      if (problem_.dropout.key) draw_dropout(first);
      const int end = min(kColumns, own.end - first);
#pragma unroll 1
      for (int column = max(own.begin - first, 0) / (kSide * kN) * (kSide * kN); column < end; column += kSide * kN) {
        within_ = column;
        visit(stage(slot, first).from(column));
      }
    }
    __syncthreads();
  }

  // Within `visit`: sets the scores that the band or the end of the sequence hides to -infinity.
  __device__ __forceinline__ void hide(typename Tiling::Scores& scores, int first_column) const {
    const int last_seen = min(first_row + band_.right, item_.span.length - 1);
    if (first_column >= first_row + Tiling::kWarpRows - 1 - band_.left && first_column + kSide * kN - 1 <= last_seen)
      return;
    const int own_column = first_column + lane() % 4 * 2;
    UNROLLED(r, kM)
      UNROLLED(i, 8) {
        const int low = row(r, i) - band_.left - own_column;
        const int high = min(row(r, i) + band_.right, item_.span.length - 1) - own_column;
        UNROLLED(c, kN) {
          const int column = kSide * c + Sums::column_of(i);
          if (column < low || column > high) scores[r][c].at[i] = -INFINITY;
        }
      }
  }

  // Within `visit`, under dropout: which of a fragment's elements stay.
  struct Keep {
    uint32_t bits;

    __device__ bool operator[](int i) const { return bits >> bit(Sums::row_of(i), Sums::column_of(i)) & 1; }
  };
  __device__ __forceinline__ Keep keep(int r, int c) const {
    const int row = lane() / 4, column = lane() % 4 * 2;
    const int word = keys_are_rows ? word_in_tile(column, row) : word_in_tile(row, column);
    return {__shfl_sync(kWholeWarp, drawn_[r], (within_ / kSide + c) * 8 + word) >> bit(row, column)};
  }

  // After `run`.
  __device__ __forceinline__ void store(const typename Tiling::Results& results, const HeadRows& into) const {
    memory().from(warp * Tiling::kWarpRows).store(results, into, first_row);
  }

 private:
  static constexpr __device__ int bit(int row, int column) {
    return keys_are_rows ? bit_in_word(column, row) : bit_in_word(row, column);
  }

  static __device__ Rows memory() {
    extern __shared__ __align__(256) uint4 chunks[];
    return {chunks};
  }

  static __device__ Columns<Tiling> stage(int slot, int first) {
    __shared__ __align__(256) float numbers[kStages][2][64];
    const Rows rows = memory().from(slot * 2 * kColumns);
    return {first, {rows, rows.from(kColumns)}, {numbers[slot][0], numbers[slot][1]}};
  }

  // Each lane draws one of the eight words of one of a stage's dropout tiles.
  __device__ __forceinline__ void draw_dropout(int first_column) {
    UNROLLED(r, kM) {
      const int rows = first_row / kSide + r, columns = first_column / kSide + lane() / 8;
      drawn_[r] = attention_keep_word(problem_.dropout, seed_, item_.head, item_.span.first,
                                      keys_are_rows ? columns : rows, keys_are_rows ? rows : columns, lane() % 8);
    }
  }

  const AttentionProblem& problem_;
  const Item& item_;
  const Band band_;
  const uint64_t seed_;
  uint32_t drawn_[kM];
  int within_;  // the columns being visited, in their stage
};

// `kernel` takes the arguments and the Runs, and keeps `kept` matrices.
template <class Tiling, auto kernel, class Arguments>
void launch(const Arguments& arguments, const AttentionProblem& problem, int kept, const Gpu& gpu) {
  const Runs runs = Runs::of(problem.sequences, Tiling::kRunLength);
  const int bytes = Tiling::shared_bytes(kept, stages_for(compiled_architecture(gpu.index)));
  reserve_shared_memory<kernel>(bytes, gpu);
  launch_early("an attention kernel", kernel, runs.count * problem.heads, kThreads, bytes, gpu, arguments, runs);
}

// Calls `function(Tag<T>, width)` with the narrowest width that holds a head.
template <class Function>
void dispatch_head(const AttentionProblem& problem, Function&& function) {
  dispatch_half(problem.type, [&](auto tag) {
    if (problem.head_size <= 32) return function(tag, std::integral_constant<int, 32>{});
    problem.head_size <= 64 ? function(tag, std::integral_constant<int, 64>{})
                            : function(tag, std::integral_constant<int, 128>{});
  });
}

}  // namespace engine::mma
