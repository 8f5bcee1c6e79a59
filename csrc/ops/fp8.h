// The FP8 forms of a product's operands. They exist on the CPU and on Hopper.
#pragma once

#include <utility>

#include "kernels/fp8_weights.h"
#include "support/context.h"

namespace engine::ops {

using kernels::Fp8Format;

// A matrix with a row for each token.
struct Fp8 {
  Tensor bytes;
  Tensor rows;  // [tokens, 2] of fp32: a kernels::Fp8Row for each
  Fp8Format format = Fp8Format::e4m3;
  Tensor fits;  // [tokens, 2] of bool, while its scales are estimates: a kernels::Fp8Fit for each

  // Without `rows` it takes new ones, which may outlive the bytes.
  static Fp8 empty(int64_t tokens, int64_t columns, Fp8Format format, const Context& context, const Tensor& rows = {});

  explicit operator bool() const { return bytes.defined(); }
  kernels::Fp8Matrix matrix() const { return {pointer<uint8_t>(bytes), pointer<kernels::Fp8Row>(rows)}; }
  kernels::Fp8Estimate estimate() const {
    return {pointer<uint8_t>(bytes), matrix().rows, pointer<kernels::Fp8Fit>(fits)};
  }
};

// A matrix in one or both of the forms that a product takes.
struct Operand {
  Tensor values;
  Fp8 fp8;
};
enum class Forms { values, fp8, both };

// Its FP8 form. Rows that lack one, or whose estimated scale does not serve, are rounded with the least scale that
// holds them, or with the one in `rows`.
Fp8 rounded(const Operand& matrix, Fp8Format format, const Context& context, const Tensor& rows = {});

// Into a matrix that has its scales.
void round_into(const Fp8& into, const Tensor& values);

// A weight in e4m3.
struct Fp8Copy {
  Tensor bytes;
  Tensor range;  // [4] of fp32: a kernels::Fp8Range
};

// Those of `weights`, which are of one half type. The ranges may outlive the bytes.
std::vector<Fp8Copy> rounded(at::TensorList weights, const Context& context);

// The rest of that work, for copies that the optimizer has `written` and measured.
void round_weights(at::ArrayRef<kernels::Fp8Copy> copies, Type type, bool written, at::Device device);

struct Fp8Weight {
  Fp8Copy copy;         // with a row for each column of the product
  at::ScalarType type;  // the half type that it stands for
  Tensor bias;          // may be undefined

  int64_t outputs() const { return copy.bytes.size(0); }
  const kernels::Fp8Range* range() const { return pointer<kernels::Fp8Range>(copy.range); }
};

// Collects transposes, so that the next product can do them on the side.
class Transposes {
 public:
  // [columns, padded_rows], which holds its values after the next `take` or `run`.
  Tensor add(const Tensor& bytes, int64_t padded_rows, const Context& context, const Tensor& shares = {});

  struct Waiting {
    kernels::Transpose kernel;
    std::vector<Tensor> held;  // until it is launched
  };
  Waiting take() { return std::exchange(waiting_, {}); }
  void run();

 private:
  Waiting waiting_;
};

inline int64_t padded_tokens(int64_t tokens) { return round_up(tokens, kernels::kFp8TokenMultiple); }

}  // namespace engine::ops
