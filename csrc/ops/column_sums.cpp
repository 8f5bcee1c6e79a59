#include "ops/column_sums.h"

#include <algorithm>

#include "kernels/column_sums.h"

namespace engine::ops {

void column_sums(const Tensor& matrix, const Gradient& sums, const Context& context) {
  if (!sums || sums.into.numel() == 0) return;
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  const int64_t parts = std::clamp<int64_t>(rows / 64, 1, 64);
  Tensor partials =
      context.temporary({parts, 1, columns}, matrix.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  launch(kernels::PartialSums{values(matrix), pointer(partials), rows, columns, parts}, context.device);
  finish_sums(partials, sums);
}

void finish_sums(const Tensor& partials, at::ArrayRef<Gradient> sums) {
  TORCH_INTERNAL_ASSERT(sums.size() <= kernels::FinishSums::kMostVectors && int64_t(sums.size()) == partials.size(1));
  if (std::none_of(sums.begin(), sums.end(), [](const Gradient& sum) { return bool(sum); })) return;
  kernels::FinishSums kernel{values(partials), {}, partials.size(0), partials.size(1), partials.size(2)};
  std::transform(sums.begin(), sums.end(), kernel.sums, destination);
  launch(kernel, partials.device());
}

}  // namespace engine::ops
