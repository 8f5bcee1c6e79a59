// Dynamic scheduling for kernels that stay resident. Their blocks take the number of their next piece of work from a
// counter, so a block that another stream keeps waiting, as NCCL's kernels do, leaves its share to the others.
#pragma once

#include "cuda/common.cuh"

namespace engine::cuda {

class WorkCounter {
 public:
  WorkCounter() = default;
  // For the next launch on the GPU's stream. It is another than those of the three launches before, so the kernel may
  // use it while they still run.
  explicit WorkCounter(const Gpu& gpu);

  __host__ __device__ explicit operator bool() const { return count_; }

  // Each of the `takers` calls this until it gets a number past the `pieces`, and then no more. The last call thereby
  // leaves the counter at zero for a later launch.
  __device__ __forceinline__ int take(int pieces, int takers) const { return atomicInc(count_, pieces + takers - 1); }

 private:
  unsigned* count_ = nullptr;
};

}  // namespace engine::cuda
