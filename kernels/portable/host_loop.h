// CPU loops that are compiled for several x86-64 instruction sets and dispatched at run time.
#pragma once

#include <algorithm>
#include <functional>

#include "kernels/cpu_vectors.h"
#include "kernels/portable/target.h"

namespace weft::portable {

/// Runs the tasks in [first, last).
using TaskRange = std::function<void(int64_t first, int64_t last)>;

/// Limits the thread count for small work, because waking a thread costs as much as streaming tens
/// of thousands of elements.
inline int threads_worth_waking(int threads, int64_t tasks, int64_t elements) {
  return static_cast<int>(std::clamp<int64_t>(std::min(elements / 32768, tasks), 1, threads));
}

#ifndef __CUDACC__

inline void spread(int threads, int64_t tasks, const TaskRange& range) {
  if (threads == 1) return range(0, tasks);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    range(tasks * thread / threads, tasks * (thread + 1) / threads);
  }
}

// These functions take the loop by value, so the compiler knows that the loop's stores cannot alias
// its captured fields.
template <class Loop>
[[gnu::flatten]] void run_baseline(Loop loop, int64_t first, int64_t last) {
  loop(first, last);
}

#ifdef __x86_64__
template <class Loop>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(Loop loop, int64_t first, int64_t last) {
  loop(first, last);
}

template <class Loop>
[[gnu::flatten, gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma")]] void run_avx512(
    Loop loop, int64_t first, int64_t last) {
  loop(first, last);
}
#endif

/// Returns the version of `loop` that uses cpu_vectors(). `loop` must outlive the result.
template <class Loop>
TaskRange vectorised(const Loop& loop) {
  auto* run = &run_baseline<Loop>;
#ifdef __x86_64__
  if (cpu_vectors() == CpuVectors::avx2) run = &run_avx2<Loop>;
  if (cpu_vectors() == CpuVectors::avx512) run = &run_avx512<Loop>;
#endif
  return [run, &loop](int64_t first, int64_t last) { run(loop, first, last); };
}

#endif

}  // namespace weft::portable
