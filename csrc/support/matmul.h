// One cuBLASLt product: its description, the algorithms for it, and the call.
#pragma once

#include <cublasLt.h>

#include <tuple>
#include <vector>

#include "support/gemm.h"

namespace engine::cuda {

// Everything that the choice of an algorithm may depend on.
struct Problem {
  ops::Gemm::Form form;
  Type input_type, output_type;
  int64_t tokens, in, out;  // the sizes of the linear op
  uint32_t alignment;       // of every pointer, in bytes, up to 16
  bool bias, addend, tf32;
  bool fp8;  // `input_type` then means nothing

  static Problem of(const ops::Gemm& gemm);

  // Whether the order of the sums sets the error, rather than the rounding of the operands.
  bool full_precision() const { return input_type == Type::fp64 || (input_type == Type::fp32 && !tf32); }

  auto fields() const {
    return std::tie(tokens, in, out, form, input_type, output_type, alignment, bias, addend, tf32, fp8);
  }
};

using Algorithm = cublasLtMatmulHeuristicResult_t;

// cuBLASLt's descriptors for a problem. They take no allocation, so each call makes its own and threads share none.
class Matmul {
 public:
  explicit Matmul(const Problem& problem);

  // At least one and at most `count`, in the order of cuBLASLt's preference.
  std::vector<Algorithm> suggestions(int count);

  // On torch's current stream, into `output` rather than the GEMM's own.
  cublasStatus_t run(const Algorithm& algorithm, const ops::Gemm& gemm, const at::Tensor& output);

 private:
  Problem problem_;
  cublasLtMatmulDescOpaque_t operation_;
  cublasLtMatrixLayoutOpaque_t a_, b_, output_;
};

void check(cublasStatus_t status, const char* what);

}  // namespace engine::cuda
