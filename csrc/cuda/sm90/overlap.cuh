// Launches that overlap the end of the kernel before them in the stream.
#pragma once

#include "cuda/common.cuh"

namespace engine::sm90 {

// The kernel must call `cudaGridDependencySynchronize` before it touches global memory.
template <class Kernel, class... Arguments>
void launch_early(const char* name, Kernel kernel, dim3 blocks, dim3 threads, size_t shared_bytes, const Gpu& gpu,
                  const Arguments&... arguments) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, shared_bytes, gpu.stream, &overlap, 1};
  cuda::check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// How a kernel of a few microseconds begins: the next one may set itself up, and the last one must have ended.
__device__ __forceinline__ void begin_short_kernel() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

}  // namespace engine::sm90
