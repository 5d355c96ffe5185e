// The back end of a GPU build.
#include "kernels/runtime/backend.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <mutex>
#include <thread>

#include "kernels/cuda/architecture.h"
#include "kernels/cuda/driver.h"
#include "kernels/cuda_check.h"
#include "kernels/gpu_sheets.h"

namespace weft {
namespace {

using Clock = std::chrono::steady_clock;
using cuda::check;
using Role = Stream::Role;

constexpr std::chrono::milliseconds check_interval{20};
constexpr std::chrono::microseconds nap{50};
// A wait spins for this long, because waking late from a sleep leaves the GPU idle. No ordinary
// step waits longer.
constexpr std::chrono::seconds longest_spin{2};

cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.handle.get()); }

/// Events keep their pool alive, since they may outlive the device.
class EventPool : public std::enable_shared_from_this<EventPool> {
 public:
  explicit EventPool(unsigned flags) : flags_(flags) {}

  Event record(cudaStream_t stream) {
    Event event{{take().release(), [pool = shared_from_this()](cudaEvent_t used) {
                   const std::lock_guard lock(pool->mutex_);
                   pool->idle_.emplace_back(used);
                 }}};
    check(cudaEventRecord(native(event), stream), "record an event");
    return event;
  }

 private:
  using OwnedEvent = cuda::Owned<cudaEvent_t, cudaEventDestroy>;

  OwnedEvent take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      cudaEvent_t created = nullptr;
      check(cudaEventCreateWithFlags(&created, flags_), "create an event");
      return OwnedEvent(created);
    }
    OwnedEvent event = std::move(idle_.back());
    idle_.pop_back();
    return event;
  }

  unsigned flags_;
  std::mutex mutex_;
  std::vector<OwnedEvent> idle_;
};

/// The count is 1 if CUDA_VISIBLE_DEVICES shows each rank only its own GPU.
int choose_gpu(int node_rank) {
  cuda::require_driver();
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    refuse(
        "this weft was built for a GPU and finds none ({}). Ask the scheduler for one, check the "
        "driver and CUDA_VISIBLE_DEVICES, or use a CPU build.",
        cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
  }
  return node_rank % count;
}

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(int node_rank) : gpu_(choose_gpu(node_rank)) {
    check(cudaSetDevice(gpu_), "open this rank's GPU");
    check(cudaGetDeviceProperties(&properties_, gpu_), "describe the GPU");
    if (cuda::compiled_architecture() == 0) {
      refuse(
          "this weft was not built for the {}. Build it with {} in CMAKE_CUDA_ARCHITECTURES, or in "
          "Spack's cuda_arch.",
          properties_.name, CudaBackend::capability());
    }
    int low = 0;
    int high = 0;
    check(cudaDeviceGetStreamPriorityRange(&low, &high), "list stream priorities");
    // Other streams get a higher priority, or collectives would start only in gaps between kernels.
    for (int role = 0; role < Stream::role_count; ++role) {
      const int priority = static_cast<Role>(role) == Role::compute ? low : high;
      cudaStream_t stream = nullptr;
      check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
            "create a stream");
      streams_[role].reset(stream);
    }
  }

  std::string name() const override { return properties_.name; }
  int gpu_number() const override { return gpu_; }
  int capability() const override { return 10 * properties_.major + properties_.minor; }
  int multiprocessors() const override { return properties_.multiProcessorCount; }

  std::string gpu_id() const override {
    std::string id = fmt::format("{:04x}:{:02x}:{:02x} GPU-", properties_.pciDomainID,
                                 properties_.pciBusID, properties_.pciDeviceID);
    for (const unsigned char byte : properties_.uuid.bytes) id += fmt::format("{:02x}", byte);
    return id;
  }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure free memory");
    return static_cast<int64_t>(free);
  }

  double peak_flops(DType dtype) const override { return peak_flops_of(properties_.name, dtype); }

  Arena::Slab allocate(Space space, int64_t bytes) override {
    return space == Space::device ? allocate_on_device(bytes) : allocate_pinned(bytes);
  }

  void* native_stream(Role role) const override { return stream(role); }
  Event record(Role role) override { return events_->record(stream(role)); }

  void wait(Role role, const Event& event, const WaitCheck& /*check*/) override {
    check(cudaStreamWaitEvent(stream(role), native(event)), "order two streams");
  }

  /// Polls, because a blocking wait on a collective whose peer is gone could never be ended.
  void synchronize(const Event& event, const WaitCheck& wait_check) override {
    const Clock::time_point start = Clock::now();
    Clock::time_point checked = start;
    while (!happened(event)) {
      const Clock::time_point now = Clock::now();
      if (wait_check && now - checked > check_interval) {
        wait_check();
        checked = now;
      }
      now - start > longest_spin ? std::this_thread::sleep_for(nap) : std::this_thread::yield();
    }
  }

  bool happened(const Event& event) override {
    const cudaError_t status = cudaEventQuery(native(event));
    if (status == cudaErrorNotReady) return false;
    check(status, "finish the GPU's work");
    return true;
  }

  void transfer(Role role, const Tensor& from, const Tensor& to) override {
    const int64_t size = size_of(from.dtype);
    check(from.contiguous() && to.contiguous()
              ? cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, stream(role))
              : cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size,
                                  from.cols * size, from.rows, cudaMemcpyDefault, stream(role)),
          "copy memory");
  }

  void enqueue(Role /*role*/, std::function<void()> /*work*/) override {
    expect(false, "no host work on a GPU's stream");
  }

  Event record_time(Role role) override { return timed_events_->record(stream(role)); }

  double seconds_between(const Event& start, const Event& stop) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, native(start), native(stop)), "time a kernel");
    return 1e-3 * milliseconds;
  }

  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }

  bool settle(std::chrono::milliseconds patience) noexcept override {
    const Clock::time_point deadline = Clock::now() + patience;
    for (const auto& owned : streams_) {
      cudaError_t status = cudaSuccess;
      while ((status = cudaStreamQuery(owned.get())) == cudaErrorNotReady &&
             Clock::now() < deadline) {
        std::this_thread::sleep_for(nap);
      }
      if (status != cudaSuccess) return false;
    }
    return true;
  }

 private:
  cudaStream_t stream(Role role) const { return streams_[static_cast<int>(role)].get(); }

  Arena::Slab allocate_on_device(int64_t bytes) const {
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // Clears the error, which the next launch would otherwise report.
      fail(
          "out of GPU memory: {} MiB more were needed, and {} has {} MiB free. Lower "
          "train.micro-batch, use more GPUs, or stop the GPU's other processes.",
          bytes >> 20, name(), free_bytes() >> 20);
    }
    check(status, "allocate GPU memory");
    return {data, cudaFree};
  }

  static Arena::Slab allocate_pinned(int64_t bytes) {
    void* data = nullptr;
    if (const cudaError_t status = cudaMallocHost(&data, bytes); status != cudaSuccess) {
      cudaGetLastError();
      fail("could not pin {} MiB of host memory ({}). Ask the scheduler for more memory.",
           bytes >> 20, cudaGetErrorString(status));
    }
    return {data, cudaFreeHost};
  }

  int gpu_;
  cudaDeviceProp properties_{};
  std::array<cuda::Owned<cudaStream_t, cudaStreamDestroy>, Stream::role_count> streams_;
  std::shared_ptr<EventPool> events_ = std::make_shared<EventPool>(cudaEventDisableTiming);
  std::shared_ptr<EventPool> timed_events_ = std::make_shared<EventPool>(cudaEventDefault);
};

}  // namespace

bool built_for_gpu() { return true; }

std::unique_ptr<Backend> open_backend(const DeviceOptions& options, int /*host_threads*/) {
  return std::make_unique<CudaBackend>(options.node_rank);
}

}  // namespace weft
