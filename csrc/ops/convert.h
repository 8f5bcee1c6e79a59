// Brings weights into the type and layout that the kernels take, and their gradients back, many in one launch.
#pragma once

#include <vector>

#include "kernels/convert.h"
#include "support/context.h"

namespace engine::ops {

// Results hold their values once `run` has been called.
class Converter {
 public:
  // Where a block starts in a contiguous matrix or vector.
  struct Corner {
    const Tensor& whole;
    int64_t row, column = 0;
  };

  explicit Converter(const Context& context) : context_(context) {}

  // `parts`, joined along their first dimension as a dense tensor of `type`. That is the part
  // itself where nothing needs to change.
  Tensor joined(at::ArrayRef<Tensor> parts, at::ScalarType type);

  void insert(const Tensor& block, const Corner& to, float scale = 1);
  void extract(const Corner& from, const Gradient& block, float scale = 1);

  void run();

 private:
  void add(const Corner& from, const Corner& to, const Tensor& block, bool accumulate, float scale);

  const Context& context_;
  kernels::Convert kernel_;
  std::vector<Tensor> sources_;
};

}  // namespace engine::ops
