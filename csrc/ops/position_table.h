// The position table of disentangled attention as the kernels read it, and the way back for its gradient.
#pragma once

#include "ops/attention.h"

namespace engine::ops {

class PositionTable {
 public:
  // It holds nothing where `attention` has no relative positions.
  PositionTable(const Attention& attention, const Context& context);

  kernels::RelativePositions positions() const { return {pointer(by_distance_), distances_}; }

  // Room for a kernel's partial sums of the gradient, which `fold` then turns into that of the attention's table.
  float* partials(int parts);
  void fold(const Gradient& d_table) const;

 private:
  const Attention& attention_;
  const Context& context_;
  kernels::Distances distances_{};
  Tensor by_distance_, rows_, partials_;
};

}  // namespace engine::ops
