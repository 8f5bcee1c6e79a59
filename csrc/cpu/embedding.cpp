#include "kernels/embedding.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/common.h"

namespace engine::kernels {
namespace {

void add_row(const Values& matrix, int64_t row, std::vector<float>& sum, std::vector<float>& buffer) {
  const int64_t columns = sum.size();
  const float* from = cpu::read(matrix, row * columns, columns, buffer.data());
  for (int64_t c = 0; c < columns; ++c) sum[c] += from[c];
}

}  // namespace

void Embedding::on_cpu() const {
  at::parallel_for(0, tokens, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
    std::vector<float> sum(columns), buffer(columns);
    for (int64_t token = begin; token < end; ++token) {
      std::fill(sum.begin(), sum.end(), 0.f);
      for (int64_t k = 0; k < count; ++k) add_row(tables[k], lookups[k].ids[token], sum, buffer);
      cpu::write(output, token * columns, columns, sum.data());
    }
  });
}

void EmbeddingGradient::on_cpu() const {
  std::vector<int64_t> order(tokens);
  for (int64_t k = 0; k < count; ++k) {
    const Indices& ids = lookups[k].ids;
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return ids[a] < ids[b]; });
    // A run of equal ids belongs to the thread in whose share it starts.
    at::parallel_for(0, tokens, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
      std::vector<float> sum(columns), buffer(columns);
      for (int64_t first = begin; first < end; ++first) {
        const int64_t id = ids[order[first]];
        if (first > 0 && ids[order[first - 1]] == id) continue;
        std::fill(sum.begin(), sum.end(), 0.f);
        for (int64_t i = first; i < tokens && ids[order[i]] == id; ++i) add_row(d_output, order[i], sum, buffer);
        cpu::write(d_tables[k], id * columns, columns, sum.data());
      }
    });
  }
}

}  // namespace engine::kernels
