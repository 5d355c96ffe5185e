#include "kernels/cuda/check.h"
#include "kernels/cuda/grouped/problem.h"

namespace weft::grouped {

bool runs_on(int gpu) {
  int major = 0;
  cuda::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu),
              "describe the GPU");
  return major == 9;
}

}  // namespace weft::grouped
