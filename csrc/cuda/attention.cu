// The general attention: fp32 arithmetic on tiles of 64 x 64, for any type, head size and bias. A block owns 64 rows
// and 64 of the head's columns of one result, so nothing is summed across blocks and the order of sums is fixed.
#include "cuda/fp8.cuh"
#include "kernels/attention.h"

namespace engine::kernels {
namespace {

using namespace cuda;

constexpr int kSide = 64, kThreads = 256;
using Tile = float[kSide][kSide + 4];  // the padding spreads a column over the banks
using Patch = float[4][4];             // a thread's part of a tile

#define FOR_PATCH(i, j) \
  UNROLLED(i, 4)        \
    UNROLLED(j, 4)

__device__ int patch_row() { return threadIdx.x / 16 * 4; }
__device__ int patch_column() { return threadIdx.x % 16 * 4; }

// One head's columns of one sequence.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
  int length, width;

  __device__ float at(int row, int column) const {
    return row < length && column < width ? float(data[row * stride + column]) : 0.f;
  }
};

template <class T>
struct Block {
  const AttentionProblem& problem;
  Tile &left, &right;
  int first_column, first_row, head, sequence;
  Span span;

  __device__ Block(const AttentionProblem& problem, Tile (&tiles)[2])
      : problem(problem), left(tiles[0]), right(tiles[1]) {
    const int strips = ceil_div(problem.head_size, kSide), row_tiles = ceil_div(problem.sequences.max_length, kSide);
    int index = blockIdx.x;
    first_column = index % strips * kSide, index /= strips;
    first_row = index % row_tiles * kSide, index /= row_tiles;
    head = index % problem.heads, sequence = index / problem.heads;
    span = problem.sequences[sequence];
  }

  // Of head `which` in a [tokens, heads, head_size].
  __device__ Rows<T> rows_of(const void* tensor, int which, int heads) const {
    const int64_t stride = int64_t(heads) * problem.head_size;
    T* data = static_cast<T*>(const_cast<void*>(tensor)) + span.first * stride + int64_t(which) * problem.head_size;
    return {data, stride, span.length, problem.head_size};
  }
  // Of this head in one of the `parts` of a [tokens, parts, heads, head_size].
  __device__ Rows<T> rows(const void* tensor, int part = 0, int parts = 1) const {
    return rows_of(tensor, part * problem.heads + head, parts * problem.heads);
  }
  __device__ Rows<T> q() const { return rows_of(problem.qkv, head, problem.qkv_heads()); }
  __device__ Rows<T> k() const { return rows_of(problem.qkv, problem.key_head(head), problem.qkv_heads()); }
  __device__ Rows<T> v() const { return rows_of(problem.qkv, problem.value_head(head), problem.qkv_heads()); }
  __device__ int64_t statistic(int query) const {
    return int64_t(head) * problem.sequences.tokens + span.first + query;
  }

  // What this block's rows meet: the keys that its queries see, or the queries that see its keys.
  __device__ Range others(bool of_keys) const {
    return (of_keys ? problem.band.transposed() : problem.band).keys_of(first_row, kSide, span.length).aligned(kSide);
  }

  // sum += left^T right, over their first `depth` rows.
  __device__ void accumulate(Patch& sum, int depth) const {
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < depth; ++k) {
      const float4 l = reinterpret_cast<const float4&>(left[k][patch_row()]);
      const float4 r = reinterpret_cast<const float4&>(right[k][patch_column()]);
      const float a[] = {l.x, l.y, l.z, l.w}, b[] = {r.x, r.y, r.z, r.w};
      FOR_PATCH(i, j) sum[i][j] = fmaf(a[i], b[j], sum[i][j]);
    }
    __syncthreads();
  }

  // The dot products of this block's rows of `own` with the rows of `other` from `first` on.
  __device__ void dots(Patch& result, const Rows<T>& own, const Rows<T>& other, int first) const {
    FOR_PATCH(i, j) result[i][j] = 0;
    for (int start = 0; start < own.width; start += kSide) {
#pragma unroll
      for (int step = 0; step < kSide * kSide / kThreads; ++step) {
        const int row = threadIdx.x / 8 + step / 8 * 32, column = threadIdx.x % 8 + step % 8 * 8;
        left[column][row] = own.at(first_row + row, start + column);
        right[column][row] = other.at(first + row, start + column);
      }
      accumulate(result, min(kSide, own.width - start));
    }
  }

  // sum += weights x (this block's columns of the rows of `other` from `first` on).
  __device__ void add_weighted(Patch& sum, const Patch& weights, const Rows<T>& other, int first) const {
    FOR_PATCH(i, j) left[patch_column() + j][patch_row() + i] = weights[i][j];
#pragma unroll
    for (int step = 0; step < kSide * kSide / kThreads; ++step) {
      const int row = threadIdx.x / kSide + step * (kThreads / kSide), column = threadIdx.x % kSide;
      right[row][column] = other.at(first + row, first_column + column);
    }
    accumulate(sum, min(kSide, span.length - first));
  }

  template <Fp8Format format>
  __device__ void store(const Patch& values, void* tensor, const Fp8Guess& rounded, int part = 0, int parts = 1) const {
    const Rows<T> into = rows(tensor, part, parts);
    FOR_PATCH(i, j) {
      const int row = first_row + patch_row() + i, column = first_column + patch_column() + j;
      if (row >= into.length || column >= into.width) continue;
      T* place = into.data + row * into.stride + column;
      const float value[] = {float(*place = T(values[i][j]))};
      if constexpr (sizeof(T) == 2) {
        const int token = span.first + row;
        store_guessed<format>(value, rounded, token, guessed_scale(rounded, token), place - static_cast<T*>(tensor));
      }
    }
  }

  __device__ float score(float dot, int query, int key) const {
    if (query >= span.length || key >= span.length || !problem.band.sees(query, key)) return -INFINITY;
    const ScoreBias& bias = problem.bias;
    if (!bias.values.data) return __fmul_rn(dot, problem.scale);
    return fmaf(dot, problem.scale,
                masked_or(read(bias.values, bias.row(sequence, head, query) + key * bias.key_stride)));
  }

  // What dropout multiplies by, for the four queries and the four keys from these on: factors[query][key].
  __device__ void dropout_factors(Patch& factors, int query, int key) const {
    const Dropout& dropout = problem.dropout;
    uint32_t words[2] = {~0u, ~0u};
    for (int pair = 0; pair < 2 && dropout.key; ++pair) {
      const int word = word_in_tile(query + 2 * pair, key);
      words[pair] = attention_keep_word(dropout, *dropout.key, head, span.first, query / 16, key / 16, word);
    }
    FOR_PATCH(i, j) factors[i][j] = words[i / 2] >> bit_in_word(query + i, key + j) & 1 ? dropout.scale : 0.f;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) attention_forward(const __grid_constant__ AttentionForward args) {
  __shared__ __align__(16) Tile tiles[2];
  const Block<T> block(args.problem, tiles);
  if (block.first_row >= block.span.length) return;
  const Rows<T> q = block.q(), k = block.k(), v = block.v();
  const int query = block.first_row + patch_row();
  const Range keys = block.others(false);

  Patch output = {};
  float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, total[4] = {};
  for (int first = keys.begin; first < keys.end; first += kSide) {
    Patch p, factors;
    block.dots(p, q, k, first);
    block.dropout_factors(factors, query, first + patch_column());
    FOR_PATCH(i, j) p[i][j] = block.score(p[i][j], query + i, first + patch_column() + j);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float new_top = fmaxf(top[i], warp_max<16>(fmaxf(fmaxf(p[i][0], p[i][1]), fmaxf(p[i][2], p[i][3]))));
      const float less = new_top == -INFINITY ? 0.f : new_top, decay = expf(top[i] - less);
      top[i] = new_top, total[i] *= decay;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight = expf(p[i][j] - less);
        total[i] += weight, output[i][j] *= decay, p[i][j] = weight * factors[i][j];
      }
    }
    block.add_weighted(output, p, v, first);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    total[i] = warp_sum<16>(total[i]);
    if (block.first_column + patch_column() == 0 && query + i < block.span.length) {
      args.log_sum_exp[block.statistic(query + i)] = total[i] == 0 ? INFINITY : top[i] + logf(total[i]);
    }
  }
  FOR_PATCH(i, j) output[i][j] = total[i] == 0 ? 0.f : output[i][j] / total[i];
  block.template store<Fp8Format::e4m3>(output, args.output, args.rounded);
}

// dO . O, with a warp for each token and head.
__global__ void __launch_bounds__(kThreads) attention_row_dots(const __grid_constant__ AttentionBackward args) {
  const AttentionProblem& problem = args.problem;
  const int64_t row = int64_t(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32, token = row / problem.heads;
  if (token >= problem.sequences.tokens) return;
  const float* output = static_cast<const float*>(args.output) + row * problem.head_size;
  const float* d_output = static_cast<const float*>(args.d_output) + row * problem.head_size;
  float sum = 0;
  for (int i = threadIdx.x % 32; i < problem.head_size; i += 32) sum += output[i] * d_output[i];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) args.row_dots[row % problem.heads * problem.sequences.tokens + token] = sum;
}

// The same as P . dP. Where one key has nearly all of a query's weight, a half-precision O is too coarse to cancel it.
template <class T>
__global__ void __launch_bounds__(kThreads) attention_exact_row_dots(const __grid_constant__ AttentionBackward args) {
  __shared__ __align__(16) Tile tiles[2];
  const Block<T> block(args.problem, tiles);
  const int length = block.span.length, query = block.first_row + patch_row();
  if (block.first_row >= length || block.first_column > 0) return;
  const Range keys = block.others(false);
  float sums[4] = {};
  for (int first = keys.begin; first < keys.end; first += kSide) {
    Patch dots, d_p, factors;
    block.dots(dots, block.q(), block.k(), first);
    block.dots(d_p, block.rows(args.d_output), block.v(), first);
    block.dropout_factors(factors, query, first + patch_column());
    FOR_PATCH(i, j) {
      const float score = block.score(dots[i][j], query + i, first + patch_column() + j);
      sums[i] +=
          expf(score - args.log_sum_exp[block.statistic(min(query + i, length - 1))]) * (d_p[i][j] * factors[i][j]);
    }
  }
  UNROLLED(i, 4) {
    const float sum = warp_sum<16>(sums[i]);
    if (patch_column() == 0 && query + i < length) args.row_dots[block.statistic(query + i)] = sum;
  }
}

// The block's rows are keys, which gives dK and dV, or queries, which gives dQ and the scores' gradient.
template <class T, bool of_keys>
__global__ void __launch_bounds__(kThreads) attention_backward(const __grid_constant__ AttentionBackward args) {
  __shared__ __align__(16) Tile tiles[2];
  const AttentionProblem& problem = args.problem;
  const Block<T> block(problem, tiles);
  const int length = block.span.length;
  if (block.first_row >= length) return;
  const Rows<T> q = block.q(), k = block.k(), v = block.v();
  const Rows<T> d_output = block.rows(args.d_output);
  const Range others = block.others(of_keys);

  Patch d_own = {}, d_v = {};
  for (int first = others.begin; first < others.end; first += kSide) {
    const int own = block.first_row + patch_row(), other = first + patch_column();
    Patch p, d_s, factors;
    block.dots(p, of_keys ? k : q, of_keys ? q : k, first);
    block.dots(d_s, of_keys ? v : d_output, of_keys ? d_output : v, first);
    block.dropout_factors(factors, of_keys ? other : own, of_keys ? own : other);
    FOR_PATCH(i, j) {
      const int query = of_keys ? other + j : own + i, key = of_keys ? own + i : other + j;
      const int64_t statistic = block.statistic(min(query, length - 1));
      const float probability = expf(block.score(p[i][j], query, key) - args.log_sum_exp[statistic]);
      const float factor = of_keys ? factors[j][i] : factors[i][j];
      const float gradient = probability * (d_s[i][j] * factor - args.row_dots[statistic]);
      if (!of_keys && args.d_scores && block.first_column == 0 && query < length && key < length) {
        const int64_t side = problem.sequences.max_length, plane = int64_t(block.sequence) * problem.heads + block.head;
        args.d_scores[(plane * side + query) * side + key] = gradient;
      }
      p[i][j] = probability * factor, d_s[i][j] = gradient * problem.scale;
    }
    block.add_weighted(d_own, d_s, of_keys ? q : k, first);
    if (of_keys) block.add_weighted(d_v, p, d_output, first);
  }
  block.template store<Fp8Format::e5m2>(d_own, args.d_qkv, args.rounded, of_keys ? 1 : 0, 3);
  if (of_keys) block.template store<Fp8Format::e5m2>(d_v, args.d_qkv, args.rounded, 2, 3);
}

unsigned blocks_of(const AttentionProblem& problem) {
  const int64_t blocks = ceil_div(problem.head_size, kSide) * ceil_div(problem.sequences.max_length, kSide) *
                         problem.heads * problem.sequences.count;
  if (blocks > INT32_MAX) throw std::invalid_argument("too many sequences for this max_seqlen; split the batch");
  return blocks;
}

}  // namespace

void AttentionForward::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(problem.type, [&](auto tag) {
    attention_forward<typename decltype(tag)::type><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("attention_forward");
}

void AttentionBackward::on_cuda(const Gpu& gpu) const {
  dispatch_up_to_fp32(problem.type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (std::is_same_v<T, float>) {
      const int64_t rows = int64_t(problem.sequences.tokens) * problem.heads;
      attention_row_dots<<<ceil_div(rows, kThreads / 32), kThreads, 0, gpu.stream>>>(*this);
    } else {
      attention_exact_row_dots<T><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
    }
    attention_backward<T, true><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
    attention_backward<T, false><<<blocks_of(problem), kThreads, 0, gpu.stream>>>(*this);
  });
  check_launch("attention_backward");
}

}  // namespace engine::kernels
