#ifdef WITH_CUDA
#include "support/matmul.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace engine::cuda {
namespace {

using Form = ops::Gemm::Form;

// The limit steers cuBLASLt's choice. In full precision these are torch's limits, so the error is the same as its.
uint64_t most_workspace(const Problem& problem) {
  return problem.full_precision() && problem.bias ? 1 << 20 : 32 << 20;
}

cudaDataType_t data_type(Type type) {
  switch (type) {
    case Type::fp64: return CUDA_R_64F;
    case Type::fp32: return CUDA_R_32F;
    case Type::fp16: return CUDA_R_16F;
    default: return CUDA_R_16BF;
  }
}

// cuBLASLt is column-major, so it sees each matrix transposed, and computes output^T = op(b)^T op(a)^T.
void describe(cublasLtMatrixLayoutOpaque_t& layout, cudaDataType_t type, int64_t rows, int64_t columns) {
  check(cublasLtMatrixLayoutInit(&layout, type, columns, rows, columns), "describing a matrix");
}
void describe(cublasLtMatrixLayoutOpaque_t& layout, Type type, int64_t rows, int64_t columns) {
  describe(layout, data_type(type), rows, columns);
}

template <class Value>
void set(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t key, Value value) {
  check(cublasLtMatmulDescSetAttribute(&operation, key, &value, sizeof value), "describing a product");
}

template <class Value>
void set(cublasLtMatmulPreferenceOpaque_t& preference, cublasLtMatmulPreferenceAttributes_t key, Value value) {
  check(cublasLtMatmulPreferenceSetAttribute(&preference, key, &value, sizeof value), "setting a preference");
}

bool torch_allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

}  // namespace

void check(cublasStatus_t status, const char* what) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed in ", what, ": ", cublasLtGetStatusString(status));
}

Problem Problem::of(const ops::Gemm& gemm) {
  uintptr_t addresses = 16;
  for (const at::Tensor* tensor : {&gemm.a, &gemm.b, &gemm.output, &gemm.bias, &gemm.addend}) {
    addresses |= reinterpret_cast<uintptr_t>(ops::pointer(*tensor));
  }
  const bool fp8 = gemm.fp8_scale;
  const Type type = fp8 ? Type::bf16 : ops::type_of(gemm.a);
  const at::Tensor& weight = gemm.form == Form::weight_gradient ? gemm.output : gemm.b;
  return {gemm.form,
          type,
          ops::type_of(gemm.output),
          gemm.a.size(fp8 ? 1 : 0),
          weight.size(1),
          weight.size(0),
          uint32_t(addresses & -addresses),
          gemm.bias.defined(),
          gemm.addend.defined(),
          type == Type::fp32 && torch_allows_tf32(),
          fp8};
}

Matmul::Matmul(const Problem& problem) : problem_(problem) {
  const bool fp64 = problem.input_type == Type::fp64;
  const auto compute = fp64 ? CUBLAS_COMPUTE_64F : problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  check(cublasLtMatmulDescInit(&operation_, compute, fp64 ? CUDA_R_64F : CUDA_R_32F), "describing a product");
  if (problem.bias) set(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (problem.form == Form::forward || problem.fp8) set(operation_, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);

  const auto [tokens, in, out] = std::tie(problem.tokens, problem.in, problem.out);
  if (problem.fp8) {
    describe(a_, CUDA_R_8F_E5M2, out, tokens), describe(b_, CUDA_R_8F_E4M3, in, tokens);
    describe(output_, problem.output_type, out, in);
    return;
  }
  describe(a_, problem.input_type, tokens, problem.form == Form::forward ? in : out);
  if (problem.form == Form::weight_gradient) {
    set(operation_, CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
    describe(b_, problem.input_type, tokens, in);
    describe(output_, problem.output_type, out, in);
  } else {
    describe(b_, problem.input_type, out, in);
    describe(output_, problem.output_type, tokens, problem.form == Form::forward ? out : in);
  }
}

std::vector<Algorithm> Matmul::suggestions(int count) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference), "setting a preference");
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace(problem_));
  for (auto key : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(preference, key, problem_.alignment);
  }
  // The other ways to split a sum round its parts to the output's type.
  if (problem_.output_type == Type::fp16 || problem_.output_type == Type::bf16) {
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  }
  std::vector<Algorithm> found(count);
  check(cublasLtMatmulAlgoGetHeuristic(at::cuda::getCurrentCUDABlasLtHandle(), &operation_, &b_, &a_, &output_,
                                       &output_, &preference, count, found.data(), &count),
        "choosing an algorithm");
  TORCH_CHECK(count > 0, "cuBLASLt has no algorithm for a linear op of ", problem_.tokens, " rows, from ", problem_.in,
              " to ", problem_.out, " features");
  found.resize(count);
  return found;
}

cublasStatus_t Matmul::run(const Algorithm& algorithm, const ops::Gemm& gemm, const at::Tensor& output) {
  static constexpr double kDoubles[] = {0, 1};
  static constexpr float kFloats[] = {0, 1};
  const auto scalar = [&](int value) {
    return problem_.input_type == Type::fp64 ? static_cast<const void*>(kDoubles + value) : kFloats + value;
  };
  if (problem_.bias) set(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data_ptr());
  if (problem_.fp8) set(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.fp8_scale);
  // Taken for each call, since torch's allocator knows about streams and graph capture. Few algorithms need any.
  const size_t bytes = algorithm.workspaceSize;
  const at::DataPtr workspace = bytes ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : at::DataPtr();
  cudaStream_t stream = ops::gpu_of(output.device()).stream;
  return cublasLtMatmul(at::cuda::getCurrentCUDABlasLtHandle(), &operation_, scalar(1), gemm.b.data_ptr(), &b_,
                        gemm.a.data_ptr(), &a_, scalar(problem_.addend),
                        (problem_.addend ? gemm.addend : output).data_ptr(), &output_, output.data_ptr(), &output_,
                        &algorithm.algo, workspace.get(), bytes, stream);
}

}  // namespace engine::cuda
#endif
