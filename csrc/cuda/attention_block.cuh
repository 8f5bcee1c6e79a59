// What one block of the general attention does with tiles of 64 x 64, in fp32.
#pragma once

#include "cuda/fp8.cuh"
#include "kernels/attention.h"

namespace engine::kernels::general {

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

  __device__ Block(const AttentionProblem& problem, Tile (&tiles)[2], int head, int first_column)
      : problem(problem), left(tiles[0]), right(tiles[1]), first_column(first_column), head(head) {}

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
    dots(result, own, first_row, other, first);
  }
  __device__ void dots(Patch& result, const Rows<T>& own, int own_first, const Rows<T>& other, int first) const {
    FOR_PATCH(i, j) result[i][j] = 0;
    for (int start = 0; start < own.width; start += kSide) {
#pragma unroll
      for (int step = 0; step < kSide * kSide / kThreads; ++step) {
        const int row = threadIdx.x / 8 + step / 8 * 32, column = threadIdx.x % 8 + step % 8 * 8;
        left[column][row] = own.at(own_first + row, start + column);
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
    accumulate(sum, min(kSide, other.length - first));
  }

  template <Fp8Format format>
  __device__ void store(const Patch& values, void* tensor, const Fp8Estimate& rounded, int part = 0,
                        int parts = 1) const {
    const Rows<T> into = rows(tensor, part, parts);
    FOR_PATCH(i, j) {
      const int row = first_row + patch_row() + i, column = first_column + patch_column() + j;
      if (row >= into.length || column >= into.width) continue;
      T* place = into.data + row * into.stride + column;
      const float value[] = {float(*place = T(values[i][j]))};
      if constexpr (sizeof(T) == 2) {
        const int token = span.first + row;
        store_estimated<format>(value, rounded, token, estimated_scale(rounded, token),
                                place - static_cast<T*>(tensor));
      }
    }
  }

  __device__ bool is_masked(int query) const {
    const ScoreBias& bias = problem.bias;
    return problem.masks_queries() && query < span.length &&
           masked_or(read(bias.values, bias.row(sequence, head, 0) + query * bias.key_stride)) == -INFINITY;
  }

  __device__ float score(float dot, int query, int key) const {
    if (query >= span.length || key >= span.length || !problem.band.sees(query, key)) return -INFINITY;
    if (is_masked(query)) return 0;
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

}  // namespace engine::kernels::general
