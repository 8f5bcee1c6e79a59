// A thread takes one head of one sequence, and walks its queries in blocks whose scores stay in the cache.
#include "kernels/attention.h"

#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>

#include <atomic>
#include <vector>

#include "cpu/common.h"
#include "cpu/product.h"
#include "kernels/activation_math.h"
#include "torch_private.h"

namespace engine::kernels {
namespace {

using Vector = at::vec::Vectorized<float>;

constexpr int kTile = 16;  // the side of a dropout tile

// How many queries go together. Their scores span a window and that many keys more, so a narrow one takes fewer.
int block_of(const Band& band) { return band.left <= 128 ? 48 : 144; }

struct Matrix {
  float* data;
  int64_t rows, columns, stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix slice(int64_t first, int64_t count) const { return {(*this)[first], count, columns, stride}; }
  cpu::Factor plain() const { return {data, rows, columns, stride, 1}; }
  cpu::Factor transposed() const { return plain().transposed(); }
};

// Grows, and is reused from one head to the next.
class Buffer {
 public:
  // Rows have room for whole dropout tiles.
  Matrix shaped(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kTile);
    if (int64_t(values_.size()) < rows * stride) values_.resize(rows * stride);
    return {values_.data(), rows, columns, stride};
  }

 private:
  std::vector<float> values_;
};

at::Tensor tensor_of(const cpu::Factor& factor) {
  return at::from_blob(const_cast<float*>(factor.data), {factor.rows, factor.columns},
                       {factor.row_stride, factor.column_stride}, at::kFloat);
}

void multiply(const cpu::Factor& a, const cpu::Factor& b, const Matrix& into, float scale = 1,
              bool accumulate = false) {
  if (cpu::prefers_own_product()) {
    return cpu::own_product({a, b, into.data, into.stride, scale, accumulate ? into.data : nullptr, into.stride});
  }
  at::Tensor result = tensor_of(into.plain());
  at::cpu::addmm_(result, tensor_of(a), tensor_of(b), accumulate ? 1 : 0, scale);
}

// One head of one sequence at a time, in fp32.
class Head {
 public:
  explicit Head(const AttentionProblem& problem) : problem_(problem) {}

  int sequence, index;
  Span span;
  Matrix q, k, v;
  Range keys;  // the columns of the last `scores`

  void load(int64_t task) {
    sequence = task / problem_.heads, index = task % problem_.heads, span = problem_.sequences[sequence];
    const auto of_qkv = [&](int head, Buffer& buffer) {
      return gather(problem_.qkv, head, problem_.qkv_heads(), buffer);
    };
    q = of_qkv(index, q_), k = of_qkv(problem_.key_head(index), k_), v = of_qkv(problem_.value_head(index), v_);
  }

  // The sequence's rows of `head` in a [tokens, heads, head_size].
  Matrix gather(const void* tensor, int head, int heads, Buffer& buffer) const {
    const Matrix into = buffer.shaped(span.length, problem_.head_size);
    for (int row = 0; row < span.length; ++row) {
      const float* from = cpu::read({tensor, problem_.type}, offset(row, head, heads), into.columns, into[row]);
      if (from != into[row]) std::copy_n(from, into.columns, into[row]);
    }
    return into;
  }
  // Into this head's columns in one of the `parts` of a [tokens, parts, heads, head_size].
  void scatter(const Matrix& from, void* tensor, int part, int parts) const {
    for (int row = 0; row < span.length; ++row) {
      cpu::write({tensor, problem_.type}, offset(row, part * problem_.heads + index, parts * problem_.heads),
                 from.columns, from[row]);
    }
  }

  int64_t statistic(int query) const { return int64_t(index) * problem_.sequences.tokens + span.first + query; }

  // The masked scores of the block of queries from `first` on, over the keys that any of them sees.
  Matrix scores(int first) {
    const int rows = std::min(block_of(problem_.band), span.length - first);
    keys = problem_.band.keys_of(first, rows, span.length).aligned(kTile);
    const Matrix result = scores_.shaped(rows, keys.size());
    multiply(q.slice(first, rows).plain(), at_keys(k).transposed(), result, problem_.scale);
    for (int row = 0; row < rows; ++row) {
      if (problem_.bias.values.data) add_bias(first + row, result[row]);
      const Range seen = problem_.band.keys_of(first + row, 1, span.length);
      std::fill_n(result[row], seen.begin - keys.begin, -INFINITY);
      std::fill_n(result[row] + (seen.end - keys.begin), keys.end - seen.end, -INFINITY);
    }
    return result;
  }

  Matrix at_keys(const Matrix& by_token) const { return by_token.slice(keys.begin, keys.size()); }

  // What dropout multiplies each probability of `query` by. A block's queries must be asked for in order.
  const float* dropout_factors(int query) {
    const int tiles = ceil_div(keys.size(), kTile);
    float* factors = factors_.shaped(1, keys.size()).data;
    const Dropout dropout = problem_.dropout;
    if (!dropout.key) return std::fill_n(factors, keys.size(), 1.f) - keys.size();
    if (query % kTile == 0) draw(query / kTile, tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      const uint32_t* words = &words_[8 * tile + word_in_tile(query, 0)];
      const uint32_t even = words[0] >> bit_in_word(query, 0), odd = words[1] >> bit_in_word(query, 0);
#pragma omp simd
      for (int key = 0; key < kTile; ++key) {
        const uint32_t word = word_in_tile(0, key) ? odd : even;
        factors[tile * kTile + key] = (word >> bit_in_word(0, key) & 1) ? dropout.scale : 0.f;
      }
    }
    return factors;
  }

 private:
  int64_t offset(int row, int head, int heads) const {
    return (int64_t(span.first + row) * heads + head) * problem_.head_size;
  }

  void add_bias(int query, float* scores) {
    const ScoreBias& bias = problem_.bias;
    const int64_t start = bias.row(sequence, index, query) + keys.begin * bias.key_stride;
    const int count = keys.size();
    const float* row = cpu::read(bias.values, start, bias.key_stride ? count : 1, bias_.shaped(1, count).data);
    if (bias.key_stride) {
      for (int key = 0; key < count; ++key) scores[key] += masked_or(row[key]);
    } else {
      for (int key = 0; key < count; ++key) scores[key] += masked_or(row[0]);
    }
  }

  void draw(int query_tile, int key_tiles) {
    words_.resize(8 * key_tiles);
    const Dropout dropout = problem_.dropout;
    const uint64_t key = *dropout.key;
    const int head = index, first = span.first, key_tile = keys.begin / kTile;
    uint32_t* words = words_.data();
#pragma omp simd
    for (int w = 0; w < 8 * key_tiles; ++w) {
      words[w] = attention_keep_word(dropout, key, head, first, query_tile, key_tile, w);
    }
  }

  const AttentionProblem& problem_;
  Buffer q_, k_, v_, scores_, factors_, bias_;
  std::vector<uint32_t> words_;
};

// Sequences differ in length, so each thread draws its next head from a counter. `body` is copied for each thread.
template <class Body>
void for_each_head(const AttentionProblem& problem, const Body& body) {
  const int64_t tasks = int64_t(problem.sequences.count) * problem.heads;
  std::atomic<int64_t> next{0};
  at::parallel_for(0, tasks, 1, [&](int64_t, int64_t) {
    const ops::Opaque opaque;  // on this thread too
    Head head(problem);
    Body own = body;
    for (int64_t task = next++; task < tasks; task = next++) {
      head.load(task);
      if (head.span.length) own(head);
    }
  });
}

void exponentiate(float* row, int64_t count, float less) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) row[i] = math::power_of_two((row[i] - less) * 1.44269504f);
}

float dot(const float* a, const float* b, int64_t count) {
  return at::vec::map2_reduce_all<float>(std::multiplies<Vector>(), std::plus<Vector>(), a, b, count);
}

}  // namespace

void AttentionForward::on_cpu() const {
  for_each_head(problem, [this, buffer = Buffer()](Head& head) mutable {
    const Matrix result = buffer.shaped(head.span.length, problem.head_size);
    for (int first = 0; first < head.span.length; first += block_of(problem.band)) {
      const Matrix p = head.scores(first);
      for (int row = 0; row < p.rows; ++row) {
        float* scores = p[row];
        const auto larger = [](Vector a, Vector b) { return at::vec::maximum(a, b); };
        const float top = at::vec::reduce_all<float>(larger, scores, p.columns);
        exponentiate(scores, p.columns, top == -INFINITY ? 0 : top);
        const float total = at::vec::reduce_all<float>(std::plus<Vector>(), scores, p.columns);
        log_sum_exp[head.statistic(first + row)] = total == 0 ? INFINITY : top + std::log(total);
        const float *factors = head.dropout_factors(first + row), share = total == 0 ? 0 : 1 / total;
        for (int64_t key = 0; key < p.columns; ++key) scores[key] *= factors[key] * share;
      }
      multiply(p.plain(), head.at_keys(head.v).plain(), result.slice(first, p.rows));
    }
    head.scatter(result, output, 0, 1);
  });
}

void AttentionBackward::on_cpu() const {
  struct Buffers {
    Buffer d_output, d_scores, d_qkv[3];
  };
  for_each_head(problem, [this, buffers = Buffers()](Head& head) mutable {
    const int length = head.span.length;
    const Matrix d_out = head.gather(d_output, head.index, problem.heads, buffers.d_output);
    const auto zeros = [&](Buffer& buffer) {
      const Matrix matrix = buffer.shaped(length, problem.head_size);
      std::fill_n(matrix.data, matrix.rows * matrix.stride, 0.f);
      return matrix;
    };
    const Matrix d_q = zeros(buffers.d_qkv[0]), d_k = zeros(buffers.d_qkv[1]), d_v = zeros(buffers.d_qkv[2]);
    for (int first = 0; first < length; first += block_of(problem.band)) {
      const Matrix p = head.scores(first), d_s = buffers.d_scores.shaped(p.rows, p.columns);
      const int64_t keys = p.columns;
      multiply(d_out.slice(first, p.rows).plain(), head.at_keys(head.v).transposed(), d_s);
      for (int row = 0; row < p.rows; ++row) {
        float *probability = p[row], *gradient = d_s[row];
        exponentiate(probability, keys, log_sum_exp[head.statistic(first + row)]);
        // Far from zero, the rounding of the log-sum-exp leaves a row that does not add up to 1.
        const float total = at::vec::reduce_all<float>(std::plus<Vector>(), probability, keys);
        const float *factors = head.dropout_factors(first + row), share = total == 0 ? 0 : 1 / total;
        for (int64_t key = 0; key < keys; ++key) gradient[key] *= factors[key], probability[key] *= share;
        const float mean = dot(probability, gradient, keys);
#pragma omp simd
        for (int64_t key = 0; key < keys; ++key) {
          gradient[key] = probability[key] * (gradient[key] - mean);
          probability[key] *= factors[key];
        }
        const int64_t side = problem.sequences.max_length, plane = int64_t(head.sequence) * problem.heads + head.index;
        if (d_scores) std::copy_n(gradient, keys, d_scores + (plane * side + first + row) * side + head.keys.begin);
      }
      multiply(p.transposed(), d_out.slice(first, p.rows).plain(), head.at_keys(d_v), 1, true);
      multiply(d_s.transposed(), head.q.slice(first, p.rows).plain(), head.at_keys(d_k), problem.scale, true);
      multiply(d_s.plain(), head.at_keys(head.k).plain(), d_q.slice(first, p.rows), problem.scale);
    }
    head.scatter(d_q, d_qkv, 0, 3), head.scatter(d_k, d_qkv, 1, 3), head.scatter(d_v, d_qkv, 2, 3);
  });
}

}  // namespace engine::kernels
