#include "kernels/rows.h"

#include <vector>

#include "cpu/common.h"

namespace engine::kernels {

void MoveRows::on_cpu() const {
  at::parallel_for(0, output_rows, cpu::row_grain(columns), [&](int64_t begin, int64_t end) {
    std::vector<float> buffer(columns), zeros(columns);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t source = source_of(row);
      const float* from = source < 0 ? zeros.data() : cpu::read(input, source * columns, columns, buffer.data());
      cpu::write(output, row * columns, columns, from);
    }
  });
}

}  // namespace engine::kernels
