// The position terms of one head of one sequence. Each token is multiplied by the positions that it meets, and the
// scores then pick from those products by distance.
#pragma once

#include "cpu/attention_matrix.h"
#include "kernels/attention.h"

namespace engine::cpu::attention {

// Content x position for the queries, or position x content for the keys.
class PositionTerm {
 public:
  PositionTerm(const kernels::AttentionProblem& problem, bool of_keys) : problem_(problem), of_keys_(of_keys) {}

  void load(int head, const Matrix& content) {
    const kernels::Distances& distances = problem_.relative.distances;
    content_ = content, most_ = std::min<int>(distances.most(), content.rows) - 1;
    first_ = ((distances.most() - most_) * 2 + !of_keys_) * problem_.q_width() + head * problem_.head_size;
    table_ = table_buffer_.shaped(2 * most_ + 1, problem_.head_size);
    for (int row = 0; row < table_.rows; ++row) {
      copy_row({problem_.relative.table, problem_.type}, first_ + row * 2 * problem_.q_width(), table_, row);
    }
    products_ = products_buffer_.shaped(content.rows, table_.rows);
    for_each_band([&](int first, int count, Range met) {
      multiply(content_.slice(first, count).plain(), table_.slice(met.begin, met.size()).transposed(),
               products_.slice(first, count).at_columns(met.begin, met.size()), problem_.scale);
    });
  }

  // `scores` are those of the queries from `query` on and the keys from `key` on.
  void add_to(const Matrix& scores, int query, int key) const {
    pair_up(scores, query, key, products_, [](float& score, float& product) { score += product; });
  }

  void begin_gradient() { d_products_ = d_products_buffer_.zeros(products_.rows, products_.columns); }
  void add_gradient(const Matrix& d_scores, int query, int key) const {
    pair_up(d_scores, query, key, d_products_, [](float& d_score, float& d_product) { d_product += d_score; });
  }

  // Adds to both. `d_by_distance` is one partial sum of the table's gradient, and may be null.
  void finish_gradient(const Matrix& d_content, float* d_by_distance) const {
    for_each_band([&](int first, int count, Range met) {
      const Matrix band = d_products_.slice(first, count).at_columns(met.begin, met.size());
      multiply(band.plain(), table_.slice(met.begin, met.size()).plain(), d_content.slice(first, count), problem_.scale,
               true);
      if (!d_by_distance) return;
      const Matrix d_table{d_by_distance + first_, table_.rows, table_.columns, 2 * problem_.q_width()};
      multiply(band.transposed(), content_.slice(first, count).plain(), d_table.slice(met.begin, met.size()),
               problem_.scale, true);
    });
  }

 private:
  int column_of(int distance) const { return std::clamp(distance, -most_, most_) + most_; }

  // Calls `body(first, count, columns)` for a few tokens at a time, with the columns of the distances that they meet.
  template <class Body>
  void for_each_band(const Body& body) const {
    constexpr int kTokens = 48;
    const int length = content_.rows;
    for (int first = 0; first < length; first += kTokens) {
      const int count = std::min(kTokens, length - first), ahead = length - 1 - first, behind = first + count - 1;
      body(first, count, Range{column_of(of_keys_ ? -behind : -ahead), column_of(of_keys_ ? ahead : behind) + 1});
    }
  }

  template <class Body>
  void pair_up(const Matrix& scores, int query, int key, const Matrix& by_token, const Body& body) const {
    if (of_keys_) {
      for (int j = 0; j < scores.columns; ++j) {
        for (int i = 0; i < scores.rows; ++i) body(scores[i][j], by_token[key + j][column_of(query + i - key - j)]);
      }
    } else {
      for (int i = 0; i < scores.rows; ++i) {
        for (int j = 0; j < scores.columns; ++j)
          body(scores[i][j], by_token[query + i][column_of(query + i - key - j)]);
      }
    }
  }

  const kernels::AttentionProblem& problem_;
  const bool of_keys_;
  int most_;       // farther distances have the row of this one
  int64_t first_;  // where the head's row for -most_ lies in the table
  Matrix content_, table_, products_, d_products_;
  Buffer table_buffer_, products_buffer_, d_products_buffer_;
};

}  // namespace engine::cpu::attention
