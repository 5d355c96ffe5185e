#pragma once

#include <omp.h>

#include <exception>
#include <vector>

#include "kernels/tensor.h"

namespace weft::host {

/// Calls work(task, thread) for each task in [0, tasks), with thread in [0, threads). Rethrows
/// an exception, which OpenMP would otherwise turn into an abort.
template <class Work>
void share_out(int64_t tasks, int threads, const Work& work) {
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (tasks > 1 && threads > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    try {
      work(task, omp_get_thread_num());
    } catch (...) {
#pragma omp critical(weft_share_out)
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

/// A reusable fp32 scratch matrix for one thread. Like a library's workspace it is allocated
/// outside the arena, because the arena's layout must not depend on the number of threads.
class Scratch {
 public:
  Tensor matrix(int64_t rows, int64_t cols) {
    constexpr int64_t line = 16;
    const auto size = static_cast<size_t>(rows * cols + line);
    if (values_.size() < size) values_.resize(size);
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(values_.data()) / 4 % line);
    return Tensor::over(values_.data() + line - skew, DType::fp32, rows, cols);
  }

 private:
  std::vector<float> values_;
};

}  // namespace weft::host
