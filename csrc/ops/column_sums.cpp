#include "ops/column_sums.h"

#include <algorithm>

namespace engine::ops {

void column_sums(const Tensor& matrix, const Gradient& sums, const Context& context) {
  if (!sums || sums.into.numel() == 0) return;
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  const int64_t parts = std::clamp<int64_t>(rows / 64, 1, 64);
  Tensor partials =
      context.temporary({parts, 1, columns}, matrix.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  launch(kernels::PartialSums{values(matrix), pointer(partials), rows, columns, parts}, context.device);
  finish_sums(partials, sums, context);
}

void finish_sums(const Tensor& partials, at::ArrayRef<Gradient> sums, const Context& context) {
  if (context.pending_sums) return context.pending_sums->add(partials, sums);
  PendingSums own;
  own.add(partials, sums);
  own.finish();
}

void PendingSums::add(const Tensor& partials, at::ArrayRef<Gradient> sums) {
  TORCH_INTERNAL_ASSERT(int64_t(sums.size()) == partials.size(1));
  const int64_t columns = partials.size(2);
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!sums[i] || columns == 0) continue;
    const Values own{pointer<char>(partials) + i * columns * partials.element_size(), type_of(partials)};
    partials_.at(kernel_.count) = partials;
    kernel_.vectors[kernel_.count++] = {own, destination(sums[i]), partials.size(0), columns,
                                        partials.size(1) * columns};
  }
}

void PendingSums::finish() {
  if (kernel_.count) launch(kernel_, partials_[0].device());
  *this = {};
}

}  // namespace engine::ops
