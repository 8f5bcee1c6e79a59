#include <array>
#include <atomic>

#include "cuda/common.cuh"
#include "kernels/architecture.h"

namespace engine {
namespace {

__global__ void nothing() {}

int look_up(int device) {
  int current;
  cuda::check(cudaGetDevice(&current), "finding the current GPU");
  if (device != current) cuda::check(cudaSetDevice(device), "choosing a GPU");
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, nothing);
  cudaGetLastError();
  if (device != current) cuda::check(cudaSetDevice(current), "choosing a GPU");
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) return 0;
  cuda::check(status, "loading the kernels");
  return attributes.ptxVersion;
}

}  // namespace

int compiled_architecture(int device) {
  static std::array<std::atomic<int>, 128> known{};  // torch's device index is a signed byte
  std::atomic<int>& architecture = known.at(device);
  if (!architecture) architecture = look_up(device);
  return architecture;
}

}  // namespace engine
