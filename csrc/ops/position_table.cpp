#include "ops/position_table.h"

namespace engine::ops {

PositionTable::PositionTable(const Attention& attention, const Context& context)
    : attention_(attention), context_(context) {
  const Tensor& table = attention.position_table;
  if (!table.defined()) return;
  const int64_t width = attention.shape.q_width();
  distances_ = kernels::Distances::of(attention.buckets, attention.batch.max_length);
  by_distance_ = context.temporary({distances_.rows(), 2, width}, table.scalar_type());
  rows_ = context.temporary({distances_.rows()}, at::kInt);
  launch(kernels::SpreadBuckets{type_of(table), pointer(table), width, attention.buckets, distances_,
                                pointer(by_distance_), pointer<int32_t>(rows_)},
         context.device);
}

float* PositionTable::partials(int parts) {
  partials_ = context_.temporary({parts, distances_.rows(), 2, attention_.shape.q_width()}, at::kFloat);
  return pointer<float>(partials_);
}

void PositionTable::fold(const Gradient& d_table) const {
  launch(kernels::FoldBuckets{pointer<float>(partials_), int(partials_.size(0)), attention_.shape.q_width(), distances_,
                              pointer<int32_t>(rows_), int(d_table.into.size(0)), destination(d_table)},
         context_.device);
}

}  // namespace engine::ops
