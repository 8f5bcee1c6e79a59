#include "kernels/cross_entropy.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cmath>
#include <vector>

#include "cpu/common.h"

namespace engine::kernels {
namespace {

using Vector = at::vec::Vectorized<float>;

RowScore score_row(const float* logits, int64_t classes, int64_t label) {
  const float largest =
      at::vec::reduce_all<float>([](Vector a, Vector b) { return at::vec::maximum(a, b); }, logits, classes);
  const float sum = at::vec::map_reduce_all<float>([&](Vector x) { return (x - Vector(largest)).exp(); },
                                                   [](Vector a, Vector b) { return a + b; }, logits, classes);
  const bool correct = logits[label] == largest && std::find(logits, logits + label, largest) == logits + label;
  return {largest + std::log(sum), largest - logits[label] + std::log(sum), float(correct)};
}

}  // namespace

void CrossEntropy::on_cpu() const {
  at::parallel_for(0, rows, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(classes);
    for (int64_t row = begin; row < end; ++row) {
      of_rows[row] = labels[row] < 0
                         ? RowScore{}
                         : score_row(cpu::read(logits, row * columns, classes, buffer.data()), classes, labels[row]);
    }
  });
  double loss = 0, count = 0, correct = 0;
  for (int64_t row = 0; row < rows; ++row) {
    loss += of_rows[row].loss, count += labels[row] >= 0, correct += of_rows[row].correct;
  }
  *total = {float(loss / std::max(count, 1.0)), float(count), float(correct)};
}

void CrossEntropyGradient::on_cpu() const {
  const float scale = *d_loss / std::max(total->count, 1.f);
  cpu::for_each_part(rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    std::vector<float> buffer(classes), gradient(columns);
    float* sums = partials + part * columns;
    std::fill_n(sums, columns, 0.f);
    for (int64_t row = begin; row < end; ++row) {
      if (labels[row] < 0) {
        std::fill(gradient.begin(), gradient.end(), 0.f);
      } else {
        const float* from = cpu::read({logits.data, logits.type}, row * columns, classes, buffer.data());
        const Vector normalizer(of_rows[row].log_normalizer);
        at::vec::map([&](Vector x) { return (x - normalizer).exp() * Vector(scale); }, gradient.data(), from, classes);
        gradient[labels[row]] -= scale;
        for (int64_t c = 0; c < classes; ++c) sums[c] += gradient[c];
      }
      cpu::write(logits, row * columns, columns, gradient.data());
    }
  });
}

}  // namespace engine::kernels
