#include "ops/batched_product.h"

#include <c10/core/DeviceGuard.h>

#include "kernels/hopper_batched_gemm.h"
#include "ops/hopper_gemm.h"
#include "support/architecture.h"

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "support/matmul.h"
#endif

namespace engine::ops {
namespace {

#ifdef WITH_CUDA
// cuBLASLt is column-major, so it sees each matrix transposed, and computes output^T = b^T a^T.
struct Stack {
  cublasLtMatrixLayoutOpaque_t layout;
  cublasOperation_t operation;
  uintptr_t alignment_bits;

  explicit Stack(const Tensor& stack) : operation(stack.is_contiguous() ? CUBLAS_OP_N : CUBLAS_OP_T) {
    const int64_t stride = stack.size(1) * stack.size(2), inner = stack.size(operation == CUBLAS_OP_N ? 2 : 1);
    const int32_t count = stack.size(0);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t key, const auto& value) {
      cuda::check(cublasLtMatrixLayoutSetAttribute(&layout, key, &value, sizeof value), "describing a stack");
    };
    const cudaDataType type = at::cuda::ScalarTypeToCudaDataType(stack.scalar_type());
    cuda::check(cublasLtMatrixLayoutInit(&layout, type, inner, stride / inner, inner), "describing a stack");
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
    alignment_bits = reinterpret_cast<uintptr_t>(stack.data_ptr()) | inner * stack.element_size();
  }
};

cublasLtMatmulHeuristicResult_t choose(cublasLtMatmulDescOpaque_t& product, Stack& a, Stack& b, Stack& addend,
                                       Stack& output) {
  cublasLtMatmulPreferenceOpaque_t wishes;
  const auto wish = [&](cublasLtMatmulPreferenceAttributes_t key, const auto& value) {
    cuda::check(cublasLtMatmulPreferenceSetAttribute(&wishes, key, &value, sizeof value), "setting a preference");
  };
  const auto alignment = [](const Stack& stack) { return uint32_t(1) << __builtin_ctzl(stack.alignment_bits | 256); };
  cuda::check(cublasLtMatmulPreferenceInit(&wishes), "setting a preference");
  wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(32) << 20);
  wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(b));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(a));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(output));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  cuda::check(cublasLtMatmulAlgoGetHeuristic(at::cuda::getCurrentCUDABlasLtHandle(), &product, &b.layout, &a.layout,
                                             &addend.layout, &output.layout, &wishes, 1, &best, &found),
              "choosing an algorithm");
  TORCH_CHECK(found, "cuBLASLt has no algorithm for a batched product");
  return best;
}

void in_library(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend, float alpha, float beta) {
  Stack left(a), right(b), added(addend), result(output);
  cublasLtMatmulDescOpaque_t product;
  cuda::check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
  for (const auto& [key, stack] :
       {std::pair{CUBLASLT_MATMUL_DESC_TRANSA, &right}, {CUBLASLT_MATMUL_DESC_TRANSB, &left}}) {
    cuda::check(cublasLtMatmulDescSetAttribute(&product, key, &stack->operation, sizeof stack->operation),
                "describing a product");
  }
  const auto best = choose(product, left, right, added, result);
  const at::DataPtr workspace = c10::cuda::CUDACachingAllocator::get()->allocate(best.workspaceSize);
  cuda::check(
      cublasLtMatmul(at::cuda::getCurrentCUDABlasLtHandle(), &product, &alpha, b.data_ptr(), &right.layout,
                     a.data_ptr(), &left.layout, &beta, addend.data_ptr(), &added.layout, output.data_ptr(),
                     &result.layout, &best.algo, workspace.get(), best.workspaceSize, gpu_of(output.device()).stream),
      "a batched product");
}
#endif

void check_stacks(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend) {
  for (const Tensor* stack : {&output, &a, &b, &addend}) {
    const bool may_be_transposed = stack == &a || stack == &b;
    TORCH_CHECK_VALUE(stack->dim() == 3 && stack->numel() && stack->scalar_type() == at::kBFloat16 &&
                          stack->device() == output.device() && stack->size(0) == output.size(0) &&
                          (stack->is_contiguous() || (may_be_transposed && stack->mT().is_contiguous())),
                      "a batched product needs dense stacks of bf16 matrices on one device; got ", stack->sizes());
  }
  TORCH_CHECK_VALUE(a.size(2) == b.size(1) && a.size(1) == output.size(1) && b.size(2) == output.size(2) &&
                        addend.sizes() == output.sizes(),
                    "a batched product cannot make ", output.sizes(), " of ", a.sizes(), " and ", b.sizes());
}

// Returns false, having done nothing, where the Hopper kernel cannot run or cuBLASLt is faster.
bool on_hopper([[maybe_unused]] const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend,
               float alpha, [[maybe_unused]] float beta, [[maybe_unused]] bool symmetric) {
  constexpr int kLeastSide = 257;  // three tiles: of fewer, a triangle of whole pairs saves nothing
  const int rows = a.size(1), depth = a.size(2), columns = b.size(2);
  const bool aligned = is_aligned(a.data_ptr()) && is_aligned(b.data_ptr()) && is_aligned(addend.data_ptr()) &&
                       is_aligned(output.data_ptr()) && rows % 8 == 0;
  if (!aligned || std::min(rows, columns) < kLeastSide || alpha == 0 || (!a.is_contiguous() && !b.is_contiguous()) ||
      hopper::obstacle(a.device(), a.scalar_type(), depth, columns)) {
    return false;
  }
#ifdef WITH_SM90
  kernels::HopperBatchedGemm{int(a.size(0)),
                             rows,
                             columns,
                             depth,
                             pointer(a),
                             pointer(b),
                             !a.is_contiguous(),
                             !b.is_contiguous(),
                             symmetric,
                             beta == 0 ? nullptr : pointer(addend),
                             alpha,
                             beta / alpha,
                             pointer(output)}
      .on_cuda(gpu_of(output.device()));
#endif
  return true;
}

void multiply_stacks(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend, float alpha,
                     float beta, bool symmetric) {
  check_stacks(output, a, b, addend);
  const c10::DeviceGuard guard(output.device());
  if (on_hopper(output, a, b, addend, alpha, beta, symmetric)) return;
#ifdef WITH_CUDA
  if (architecture_of(output.device()) >= 80) return in_library(output, a, b, addend, alpha, beta);
#endif
  // Without instructions for bf16, a product in that type is many times slower than these conversions.
  const Tensor sums = addend.to(at::kFloat);
  if (output.is_cpu()) sums.baddbmm_(a.to(at::kFloat), b.to(at::kFloat), beta, alpha);
#ifdef WITH_CUDA
  if (output.is_cuda()) in_library(sums, a.to(at::kHalf), b.to(at::kHalf), sums, alpha, beta);
#endif
  output.copy_(sums);
}

}  // namespace

void batched_product(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& addend, float alpha,
                     float beta) {
  multiply_stacks(output, a, b, addend, alpha, beta, false);
}

void symmetric_product(const Tensor& output, const Tensor& a, const Tensor& addend, float alpha, float beta) {
  multiply_stacks(output, a, a.dim() == 3 ? a.mT() : a, addend, alpha, beta, true);
}

}  // namespace engine::ops
