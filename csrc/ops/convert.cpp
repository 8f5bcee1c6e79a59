#include "ops/convert.h"

namespace engine::ops {

Tensor Converter::joined(at::ArrayRef<Tensor> parts, at::ScalarType type) {
  if (parts.size() == 1 && parts[0].scalar_type() == type) return dense(parts[0]);
  at::DimVector shape(parts[0].sizes());
  shape[0] *= parts.size();
  const Tensor result = context_.take(shape, type);
  char* into = pointer<char>(result);
  for (const Tensor& part : parts) {
    TORCH_INTERNAL_ASSERT(kernel_.count < kernels::Convert::kMostPieces);
    sources_.push_back(part.contiguous());
    kernel_.pieces[kernel_.count++] = {values(sources_.back()), {into, type_of(result)}, part.numel()};
    into += part.numel() * result.element_size();
  }
  return result;
}

void Converter::run() const {
  if (kernel_.count) launch(kernel_, context_.device);
}

}  // namespace engine::ops
