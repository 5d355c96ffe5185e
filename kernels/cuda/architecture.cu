#include "kernels/cuda/architecture.h"

namespace weft::cuda {
namespace {

__global__ void probe() {}

}  // namespace

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, probe) == cudaSuccess) return attributes.ptxVersion;
  cudaGetLastError();
  return 0;
}

}  // namespace weft::cuda
