#include "kernels/relative.h"

#include <vector>

#include "cpu/common.h"

namespace engine::kernels {

void SpreadBuckets::on_cpu() const {
  cpu::dispatch(type, [&](auto tag) {
    using T = typename decltype(tag)::type;
    for (int row = 0; row < distances.rows(); ++row) {
      rows[row] = buckets.row_of(row - distances.most());
      std::copy_n(static_cast<const T*>(table) + rows[row] * 3 * width, 2 * width,
                  static_cast<T*>(by_distance) + row * 2 * width);
    }
  });
}

void FoldBuckets::on_cpu() const {
  at::parallel_for(0, table_rows, cpu::row_grain(3 * width), [&](int64_t begin, int64_t end) {
    std::vector<float> sums(3 * width);
    for (int bucket = begin; bucket < end; ++bucket) {
      std::fill(sums.begin(), sums.end(), 0.f);
      const auto [first, last] = std::equal_range(rows, rows + distances.rows(), bucket);
      for (int row = first - rows; row < last - rows; ++row) {
        for (int part = 0; part < parts; ++part) {  // The CPU's attention leaves zeros in the rows that it skips.
          const float* own = partials + (int64_t(part) * distances.rows() + row) * 2 * width;
          for (int64_t i = 0; i < 2 * width; ++i) sums[i] += own[i];
        }
      }
      cpu::write(d_table, bucket * 3 * width, 3 * width, sums.data());
    }
  });
}

}  // namespace engine::kernels
