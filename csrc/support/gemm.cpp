#include "support/gemm.h"

#include "support/blas.h"

namespace engine::ops {

void multiply(const Gemm& gemm, [[maybe_unused]] const Context& context) {
  if (gemm.output.numel() == 0) return;
  if (gemm.a.numel() == 0) {  // an empty sum, which cuBLASLt refuses
    const Tensor& rest = gemm.bias.defined() ? gemm.bias : gemm.addend;
    rest.defined() ? gemm.output.copy_(rest) : gemm.output.zero_();
    return;
  }
#ifdef WITH_CUDA
  if (context.device.is_cuda()) return gemm.on_cuda(context);
#endif
  gemm.on_cpu();
}

#ifndef WITH_CUDA
std::shared_ptr<Blas> blas_of(at::Device) { return nullptr; }
#endif

}  // namespace engine::ops
