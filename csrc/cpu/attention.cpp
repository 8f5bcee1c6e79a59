// A thread takes one head of one sequence, and walks its queries in blocks whose scores stay in the cache.
#include "kernels/attention.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <atomic>
#include <vector>

#include "cpu/attention_relative.h"
#include "kernels/activation_math.h"
#include "torch_private.h"

namespace engine::kernels {
namespace {

using namespace cpu::attention;
using Vector = at::vec::Vectorized<float>;

// How many queries go together. Their scores span a window and that many keys more, so a narrow one takes fewer.
int block_of(const Band& band) { return band.left <= 128 ? 48 : 144; }

// One head of one sequence at a time, in fp32.
class Head {
 public:
  explicit Head(const AttentionProblem& problem) : problem_(problem) {
    if (problem.relative.table) terms.emplace_back(problem, false), terms.emplace_back(problem, true);
  }

  int sequence, index;
  Span span;
  Matrix q, k, v;
  Range keys;                       // the columns of the last `scores`
  std::vector<PositionTerm> terms;  // none, or the queries' and the keys'

  void load(int of_sequence, int head) {
    sequence = of_sequence, index = head, span = problem_.sequences[sequence];
    const auto of_qkv = [&](int place, Buffer& buffer) {
      return gather(problem_.qkv, place, problem_.qkv_heads(), buffer);
    };
    q = of_qkv(index, q_), k = of_qkv(problem_.key_head(index), k_), v = of_qkv(problem_.value_head(index), v_);
    if (!terms.empty()) terms[0].load(index, q), terms[1].load(index, k);
  }

  // The sequence's rows of `head` in a [tokens, heads, head_size].
  Matrix gather(const void* tensor, int head, int heads, Buffer& buffer) const {
    const Matrix into = buffer.shaped(span.length, problem_.head_size);
    for (int row = 0; row < span.length; ++row) copy_row({tensor, problem_.type}, offset(row, head, heads), into, row);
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
    for (const PositionTerm& term : terms) term.add_to(result, first, keys.begin);
    for (int row = 0; row < rows; ++row) {
      if (problem_.bias.values.data) add_bias(first + row, result[row]);
      if (is_masked(first + row)) std::fill_n(result[row], keys.size(), 0.f);
      const Range seen = problem_.band.keys_of(first + row, 1, span.length);
      std::fill_n(result[row], seen.begin - keys.begin, -INFINITY);
      std::fill_n(result[row] + (seen.end - keys.begin), keys.end - seen.end, -INFINITY);
    }
    return result;
  }

  bool is_masked(int query) const {
    if (!problem_.masks_queries()) return false;
    const ScoreBias& bias = problem_.bias;
    float value;
    return masked_or(*cpu::read(bias.values, bias.row(sequence, index, 0) + query * bias.key_stride, 1, &value)) ==
           -INFINITY;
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

// Sequences differ in length, so each thread draws its next task from a counter: one head of the sequences whose
// numbers are the same modulo `parts`. `body` is copied for each thread.
template <class Body>
void for_each_head(const AttentionProblem& problem, int parts, const Body& body) {
  const int64_t tasks = int64_t(parts) * problem.heads;
  std::atomic<int64_t> next{0};
  at::parallel_for(0, tasks, 1, [&](int64_t, int64_t) {
    const ops::Opaque opaque;  // on this thread too
    Head head(problem);
    Body own = body;
    for (int64_t task = next++; task < tasks; task = next++) {
      for (int sequence = task / problem.heads; sequence < problem.sequences.count; sequence += parts) {
        if (problem.sequences[sequence].length) head.load(sequence, task % problem.heads), own(head);
      }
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
  for_each_head(problem, problem.sequences.count, [this, buffer = Buffer()](Head& head) mutable {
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
  const int64_t partial_size = problem.relative.distances.rows() * 2 * problem.q_width();
  const int parts = d_relative ? relative_parts : problem.sequences.count;
  if (d_relative) std::fill_n(d_relative, parts * partial_size, 0.f);
  for_each_head(problem, parts, [&, buffers = Buffers()](Head& head) mutable {
    const int length = head.span.length;
    const Matrix d_out = head.gather(d_output, head.index, problem.heads, buffers.d_output);
    const auto zeros = [&](Buffer& buffer) { return buffer.zeros(length, problem.head_size); };
    for (PositionTerm& term : head.terms) term.begin_gradient();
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
        if (head.is_masked(first + row)) std::fill_n(gradient, keys, 0.f);
        const int64_t side = problem.sequences.max_length, plane = int64_t(head.sequence) * problem.heads + head.index;
        if (d_scores) std::copy_n(gradient, keys, d_scores + (plane * side + first + row) * side + head.keys.begin);
      }
      multiply(p.transposed(), d_out.slice(first, p.rows).plain(), head.at_keys(d_v), 1, true);
      multiply(d_s.transposed(), head.q.slice(first, p.rows).plain(), head.at_keys(d_k), problem.scale, true);
      multiply(d_s.plain(), head.at_keys(head.k).plain(), d_q.slice(first, p.rows), problem.scale);
      for (const PositionTerm& term : head.terms) term.add_gradient(d_s, first, head.keys.begin);
    }
    if (!head.terms.empty()) {
      float* partial = d_relative ? d_relative + head.sequence % parts * partial_size : nullptr;
      head.terms[0].finish_gradient(d_q, partial), head.terms[1].finish_gradient(d_k, partial);
    }
    head.scatter(d_q, d_qkv, 0, 3), head.scatter(d_k, d_qkv, 1, 3), head.scatter(d_v, d_qkv, 2, 3);
  });
}

}  // namespace engine::kernels
