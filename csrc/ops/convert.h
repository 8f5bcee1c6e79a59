// Brings weights into the type and layout that the kernels take, all in one launch.
#pragma once

#include <vector>

#include "kernels/convert.h"
#include "support/context.h"

namespace engine::ops {

class Converter {
 public:
  explicit Converter(const Context& context) : context_(context) {}

  // `parts`, which have one shape, joined along their first dimension as a dense tensor of `type`. That is the part
  // itself where nothing needs to change; otherwise it holds its values once `run` has been called.
  Tensor joined(at::ArrayRef<Tensor> parts, at::ScalarType type);

  void run() const;

 private:
  const Context& context_;
  kernels::Convert kernel_;
  std::vector<Tensor> sources_;
};

}  // namespace engine::ops
