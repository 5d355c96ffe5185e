#include "kernels/host/blas.h"

#include <cblas.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

namespace weft::host {
namespace {

/// Null unless the BLAS in this process, which a site may swap at any time, has the function.
template <class Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// OpenBLAS knows processors by their model numbers, and gives those that are newer than itself
/// kernels of half the width or less. Returns the kernels to ask for instead, or null.
const char* wider_kernels([[maybe_unused]] std::string_view chosen) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    if (chosen == "Haswell" || chosen == "Zen" || chosen == "Prescott") return "SkylakeX";
  } else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (chosen == "Prescott") return "Haswell";
  }
#endif
  return nullptr;
}

void widen_openblas() {
  constexpr const char* variable = "OPENBLAS_CORETYPE";
  auto* chosen = find_function<char*()>("openblas_get_corename");
  auto* forget = find_function<void()>("gotoblas_dynamic_quit");
  auto* choose = find_function<void()>("gotoblas_dynamic_init");
  if (!chosen || !forget || !choose || std::getenv(variable) != nullptr) return;
  if (const char* wider = wider_kernels(chosen())) {
    setenv(variable, wider, 1);
    forget();
    choose();
  }
}

/// A matrix of one row may have any stride, but BLAS checks it all the same.
int leading(const Tensor& matrix) { return narrow(std::max(matrix.stride, matrix.cols)); }

}  // namespace

void prepare_blas() {
  widen_openblas();
  if (auto* set = find_function<void(int)>("openblas_set_num_threads")) set(1);
  if (auto* set = find_function<void(int)>("MKL_Set_Num_Threads")) set(1);
  if (auto* set = find_function<void(int64_t)>("bli_thread_set_num_threads")) set(1);
}

void sgemm(const kernels::Gemm& product) {
  const auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
  cblas_sgemm(CblasRowMajor, transpose_a ? CblasTrans : CblasNoTrans,
              transpose_b ? CblasTrans : CblasNoTrans, narrow(out.rows), narrow(out.cols),
              narrow(depth_of(product)), 1, a.as<float>(), leading(a), b.as<float>(), leading(b),
              addend ? 1 : 0, out.as<float>(), leading(out));
}

}  // namespace weft::host
