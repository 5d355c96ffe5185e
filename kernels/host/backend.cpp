// The back end of a CPU build. The calling thread acts as the compute stream, and one worker thread
// serves all the other streams.
#include "kernels/runtime/backend.h"

#include <sys/mman.h>

#include <cstring>

#include "kernels/host/worker.h"
#include "kernels/node.h"

namespace weft {
namespace {

using Clock = std::chrono::steady_clock;
using Role = Stream::Role;

/// The state behind an Event's handle.
struct Mark {
  int64_t jobs = 0;  ///< The event is complete once the worker has finished this many jobs.
  Clock::time_point time;
};

const Mark& mark_of(const Event& event) { return *static_cast<const Mark*>(event.handle.get()); }

void copy_rows(const Tensor& from, const Tensor& to) {
  if (from.contiguous() && to.contiguous()) {
    std::memmove(to.data, from.data, from.bytes());
    return;
  }
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memmove(to.row_range(row, 1).data, from.row_range(row, 1).data,
                 from.cols * size_of(from.dtype));
  }
}

class HostBackend : public Backend {
 public:
  HostBackend(int node_ranks, int threads) : node_ranks_(node_ranks), threads_(threads) {}

  std::string name() const override {
    return fmt::format("CPU, {} thread{}", threads_, threads_ == 1 ? "" : "s");
  }

  int64_t free_bytes() const override { return available_host_bytes() / node_ranks_; }

  Arena::Slab allocate(Space /*space*/, int64_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      fail(
          "out of memory: {} MiB more were needed, and this rank's share has {} MiB free. Lower "
          "train.micro-batch, or use more nodes.",
          bytes >> 20, free_bytes() >> 20);
    }
    madvise(data, bytes, MADV_HUGEPAGE);  // This is a hint, so failure is harmless.
    return {data, [bytes](void* slab) { munmap(slab, bytes); }};
  }

  Event record(Role role) override {
    if (role == Role::compute) return {};
    return {std::make_shared<Mark>(Mark{.jobs = worker_.given()})};
  }

  void wait(Role role, const Event& event, const WaitCheck& check) override {
    // The worker runs jobs in submission order, so only the compute stream ever has to wait.
    if (role == Role::compute) synchronize(event, check);
  }

  void synchronize(const Event& event, const WaitCheck& check) override {
    worker_.wait(mark_of(event).jobs, check);
  }

  bool happened(const Event& event) override { return worker_.finished() >= mark_of(event).jobs; }

  void transfer(Role role, const Tensor& from, const Tensor& to) override {
    enqueue(role, [=] { copy_rows(from, to); });
  }

  void enqueue(Role role, std::function<void()> work) override {
    if (role == Role::compute) return work();
    worker_.add(std::move(work));
  }

  Event record_time(Role role) override {
    const auto mark = std::make_shared<Mark>();
    enqueue(role, [mark] { mark->time = Clock::now(); });
    if (role != Role::compute) mark->jobs = worker_.given();
    return {mark};
  }

  double seconds_between(const Event& start, const Event& stop) override {
    return std::chrono::duration<double>(mark_of(stop).time - mark_of(start).time).count();
  }

  bool settle(std::chrono::milliseconds patience) noexcept override {
    return worker_.settle(patience);
  }

 private:
  int node_ranks_;
  int threads_;
  host::Worker worker_;
};

}  // namespace

bool built_for_gpu() { return false; }

std::unique_ptr<Backend> open_backend(const DeviceOptions& options, int host_threads) {
  return std::make_unique<HostBackend>(options.node_ranks, host_threads);
}

}  // namespace weft
