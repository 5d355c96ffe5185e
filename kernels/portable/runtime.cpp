#include "kernels/portable/runtime.h"

#include <string>

#include "kernels/portable/backend.h"
#include "kernels/portable/launch.h"

// A Kokkos with OpenMP has the same check. Making it here lets any Kokkos reveal a missing flag.
#if !defined(_OPENMP) && !defined(__CUDA_ARCH__)
#error "The portable kernels must be compiled with OpenMP, also under nvcc."
#endif

namespace weft::portable {
namespace {

void initialise_kokkos([[maybe_unused]] int gpu, int threads) {
  expect(!Kokkos::is_initialized(), "one real device in a process");
#if KOKKOS_VERSION >= 30700
  Kokkos::InitializationSettings settings;
  settings.set_num_threads(threads).set_disable_warnings(true);
  if (on_gpu) settings.set_device_id(gpu);
#else
  Kokkos::InitArguments settings;
  settings.num_threads = threads;
  settings.disable_warnings = true;
#endif
  Kokkos::initialize(settings);
}

}  // namespace

Runtime::Runtime(int gpu, [[maybe_unused]] void* compute_stream, int threads) {
  initialise_kokkos(gpu, threads);
#ifdef __CUDACC__
  const ExecutionSpace space(static_cast<cudaStream_t>(compute_stream));
  backend_ = std::make_unique<Backend>(
      Backend{space, threads, space.cuda_device_prop().multiProcessorCount});
#else
  backend_ = std::make_unique<Backend>(Backend{ExecutionSpace(), threads});
#endif
}

Runtime::~Runtime() {
  backend_.reset();
  Kokkos::finalize();
}

void Runtime::push_region(std::string_view name) const {
  Kokkos::Profiling::pushRegion(std::string(name));
}

void Runtime::pop_region() const { Kokkos::Profiling::popRegion(); }

int64_t resident_teams(Stream& stream, int lanes, int threads_per_multiprocessor) {
  if (!on_gpu) return 64;
  const int multiprocessors = runtime_of(stream.device()).backend().multiprocessors;
  return int64_t{multiprocessors} * std::max(1, threads_per_multiprocessor / lanes);
}

#ifndef __CUDACC__
void run_tasks(Stream& stream, const char* label, int64_t tasks, int64_t elements,
               const TaskRange& range) {
  const Runtime::Backend& backend = runtime_of(stream.device()).backend();
  const int threads = threads_worth_waking(backend.threads, tasks, elements);
  // If Kokkos was built with only its Serial back end, `spread` runs the threads through OpenMP.
  const int shares = backend.space.concurrency() > 1 ? threads : 1;
  Kokkos::parallel_for(label, Kokkos::RangePolicy<ExecutionSpace>(backend.space, 0, shares),
                       [&](int64_t share) {
                         if (shares == 1) return spread(threads, tasks, range);
                         range(tasks * share / shares, tasks * (share + 1) / shares);
                       });
}
#endif

}  // namespace weft::portable
