#include "ops/convert.h"

#include <algorithm>

namespace engine::ops {
namespace {

int32_t width_of(const Tensor& tensor) { return tensor.dim() == 2 ? tensor.size(1) : 1; }

char* address_of(const Converter::Corner& corner) {
  return pointer<char>(corner.whole) +
         (corner.row * width_of(corner.whole) + corner.column) * corner.whole.element_size();
}

}  // namespace

Tensor Converter::joined(at::ArrayRef<Tensor> parts, at::ScalarType type) {
  if (parts.size() == 1 && parts[0].scalar_type() == type) return dense(parts[0]);
  at::DimVector shape(parts[0].sizes());
  for (const Tensor& part : parts.slice(1)) shape[0] += part.size(0);
  const Tensor result = context_.take(shape, type);
  int64_t row = 0;
  for (const Tensor& part : parts) insert(part, {result, row}), row += part.size(0);
  return result;
}

void Converter::insert(const Tensor& block, const Corner& to, float scale) {
  sources_.push_back(block.contiguous());
  add({sources_.back(), 0}, to, block, false, scale);
}

void Converter::extract(const Corner& from, const Gradient& block, float scale) {
  add(from, {block.into, 0}, block.into, block.accumulate, scale);
}

void Converter::add(const Corner& from, const Corner& to, const Tensor& block, bool accumulate, float scale) {
  const Destination into{address_of(to), type_of(to.whole), accumulate};
  // Tied weights add into one place, so they must take turns.
  const auto is_tied = [&](const kernels::Convert::Piece& piece) { return piece.to.data == into.data; };
  if (kernel_.count == kernel_.kMostPieces || std::any_of(kernel_.pieces, kernel_.pieces + kernel_.count, is_tied)) {
    run();
  }
  kernel_.pieces[kernel_.count++] = {{address_of(from), type_of(from.whole)},
                                     into,
                                     block.numel(),
                                     width_of(block),
                                     width_of(from.whole),
                                     width_of(to.whole),
                                     scale};
}

void Converter::run() {
  if (kernel_.count) launch(kernel_, context_.device);
  kernel_.count = 0;
}

}  // namespace engine::ops
