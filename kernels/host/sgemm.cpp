#include "kernels/host/sgemm.h"

#include <cblas.h>
#include <dlfcn.h>

#include <algorithm>

namespace weft::host {
namespace {

/// Returns a function of the loaded BLAS library, or null if it has none of that name. The lookup
/// is at run time because a site may swap the library after weft is built.
template <class Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// Returns the leading dimension for BLAS, which validates it even for a one-row matrix, whose
/// stride can be anything.
int leading(const Tensor& matrix) { return narrow(std::max(matrix.stride, matrix.cols)); }

}  // namespace

void prepare_blas() {
  if (auto* set = find_function<void(int)>("openblas_set_num_threads")) set(1);
  if (auto* set = find_function<void(int)>("MKL_Set_Num_Threads")) set(1);
  if (auto* set = find_function<void(int64_t)>("bli_thread_set_num_threads")) set(1);
}

void Sgemm::operator()(const kernels::Gemm& product) {
#ifdef __x86_64__
  if (vectors_ == CpuVectors::avx512) return sgemm_avx512(product, scratch_);
  if (vectors_ == CpuVectors::avx2) return sgemm_avx2(product, scratch_);
#endif
  const auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
  cblas_sgemm(CblasRowMajor, transpose_a ? CblasTrans : CblasNoTrans,
              transpose_b ? CblasTrans : CblasNoTrans, narrow(out.rows), narrow(out.cols),
              narrow(depth_of(product)), 1, a.as<float>(), leading(a), b.as<float>(), leading(b),
              addend ? 1 : 0, out.as<float>(), leading(out));
}

}  // namespace weft::host
