#include "kernels/column_sums.h"

#include <vector>

#include "cpu/common.h"

namespace engine::kernels {
namespace {

template <class Real>
void sum_rows(const Values& matrix, int64_t offset, int64_t stride, int64_t rows, int64_t columns, Real* sums) {
  std::vector<Real> buffer(columns);
  std::fill_n(sums, columns, Real(0));
  for (int64_t r = 0; r < rows; ++r) {
    const Real* row = cpu::read(matrix, offset + r * stride, columns, buffer.data());
    for (int64_t c = 0; c < columns; ++c) sums[c] += row[c];
  }
}

}  // namespace

void PartialSums::on_cpu() const {
  cpu::for_each_part(rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    auto into = [&](auto* sums) {
      sum_rows(matrix, begin * columns, columns, end - begin, columns, sums + part * columns);
    };
    matrix.type == Type::fp64 ? into(static_cast<double*>(partials)) : into(static_cast<float*>(partials));
  });
}

void FinishSums::on_cpu() const {
  std::for_each_n(vectors, count, [](const Vector& vector) {
    std::vector<double> total(vector.columns);
    sum_rows(vector.partials, 0, vector.stride, vector.parts, vector.columns, total.data());
    cpu::write(vector.sums, 0, vector.columns, total.data());
  });
}

}  // namespace engine::kernels
