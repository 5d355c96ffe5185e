// Linking libcuda would keep the executable from starting where there is no driver, as on a login
// node. This file defines the few driver functions that weft and the libraries compiled into it
// call, and each of them loads the real one on first use. If `readelf -d weft` names libcuda.so.1,
// then `nm -u weft | grep ' cu[A-Z]'` shows the function to add here.
#include "kernels/cuda/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include "base/error.h"

namespace weft::cuda {
namespace {

void* driver_library() {
  static void* const library = [] {
    void* const opened = dlopen("libcuda.so.1", RTLD_NOW);
    if (opened != nullptr) return opened;
    refuse(
        "this command needs a GPU, but this machine has no NVIDIA driver ({}). Run it on a GPU "
        "node, as the scripts in jobs/ do, or use a CPU build of weft.",
        dlerror());
  }();
  return library;
}

template <auto function, class... Arguments>
CUresult call_driver(const char* symbol, Arguments... arguments) {
  static const auto real = reinterpret_cast<decltype(function)>(dlsym(driver_library(), symbol));
  return real != nullptr ? real(arguments...) : CUDA_ERROR_NOT_FOUND;
}

}  // namespace

void require_driver() { driver_library(); }

}  // namespace weft::cuda

// cuda.h maps some names to versioned symbols, so a name is expanded before it is quoted.
#define WEFT_QUOTE(symbol) #symbol
#define WEFT_FORWARD(name, ...) return weft::cuda::call_driver<name>(WEFT_QUOTE(name), __VA_ARGS__)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
// Kokkos calls these three.
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  WEFT_FORWARD(cuStreamGetCtx, stream, context);
}
CUresult cuCtxPushCurrent(CUcontext context) { WEFT_FORWARD(cuCtxPushCurrent, context); }
CUresult cuCtxGetDevice(CUdevice* device) { WEFT_FORWARD(cuCtxGetDevice, device); }

// CUTLASS and weft's own attention call these two.
CUresult cuDriverGetVersion(int* version) { WEFT_FORWARD(cuDriverGetVersion, version); }
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  WEFT_FORWARD(cuTensorMapEncodeTiled, map, type, rank, data, sizes, strides, box, steps,
               interleave, swizzle, promotion, fill);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
