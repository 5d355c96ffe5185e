// The network of a GPU build, over NCCL.
#include <nccl.h>

#include <cstdlib>
#include <deque>
#include <exception>

#include "kernels/cuda_check.h"
#include "kernels/device.h"
#include "parallel/activity.h"
#include "parallel/launch_checks.h"
#include "parallel/network.h"

namespace weft {
namespace {

ncclDataType_t type_of(const Tensor& tensor) {
  constexpr ncclDataType_t types[] = {ncclFloat32, ncclBfloat16, ncclFloat16,
                                      ncclFloat64, ncclInt32,    ncclUint8};
  expect(static_cast<size_t>(tensor.dtype) < std::size(types), "a type that NCCL knows");
  return types[static_cast<int>(tensor.dtype)];
}

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.native()); }

/// Tracks one rank's NCCL calls until the GPU has finished them, for the watchdog and for timing.
class NcclCalls {
 public:
  explicit NcclCalls(Activity& activity) : activity_(activity) {}

  /// `name` must outlive the call's work on the GPU.
  void launch(Stream& stream, const std::string& name, const std::function<void()>& call) {
    poll();
    // An NCCL call blocks when it has to set up a connection, or when the GPU's queue is full.
    if (pending_.empty()) activity_.device_waits_in(name);
    Mark start = timing_ ? record(stream) : nullptr;
    call();
    pending_.push_back({&name, std::move(start), record(stream)});
  }

  /// Drops the calls that have finished, and tells the watchdog of the oldest that has not.
  void poll() {
    for (; !pending_.empty(); pending_.pop_front()) {
      Pending& call = pending_.front();
      const cudaError_t status = cudaEventQuery(call.end.get());
      if (status == cudaErrorNotReady) return activity_.device_waits_in(*call.name);
      cuda::check(status, "finish a collective");
      if (call.start) {
        float milliseconds = 0;
        cuda::check(cudaEventElapsedTime(&milliseconds, call.start.get(), call.end.get()),
                    "time a collective");
        seconds_ += 1e-3 * milliseconds;
        spare_.push_back(std::move(call.start));
      }
      spare_.push_back(std::move(call.end));
      activity_.note_progress();
    }
    activity_.device_waits_in({});
  }

  void start_timing() { timing_ = true; }

  /// The device must be idle.
  double stop_timing() {
    poll();
    timing_ = false;
    return std::exchange(seconds_, 0);
  }

 private:
  using Mark = cuda::Owned<cudaEvent_t, cudaEventDestroy>;
  struct Pending {
    const std::string* name = nullptr;
    Mark start;  ///< Recorded only while timing.
    Mark end;
  };

  Mark record(Stream& stream) {
    if (spare_.empty()) {
      cudaEvent_t created = nullptr;
      cuda::check(cudaEventCreate(&created), "create an event");
      spare_.emplace_back(created);
    }
    Mark mark = std::move(spare_.back());
    spare_.pop_back();
    cuda::check(cudaEventRecord(mark.get(), native(stream)), "record an event");
    return mark;
  }

  Activity& activity_;
  std::deque<Pending> pending_;
  std::vector<Mark> spare_;
  bool timing_ = false;
  double seconds_ = 0;
};

class NcclCommunicator final : public Communicator {
 public:
  /// Collective among the members.
  NcclCommunicator(World& world, NcclCalls& calls, const Group& group, Stream::Role role)
      : Communicator(position_in(group, world.rank()), narrow(std::ssize(group))),
        activity_(world.activity()),
        calls_(calls),
        members_(describe(group)) {
    const Activity::Wait wait(activity_, "connecting " + members_);
    ncclUniqueId id{};
    if (rank() == 0) {
      check(ncclGetUniqueId(&id));
      for (int member = 1; member < size(); ++member) {
        world.send(group[member], std::as_bytes(std::span(id.internal)));
      }
    } else {
      world.receive(group[0], std::as_writable_bytes(std::span(id.internal)));
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 1;
    config.maxCTAs = most_channels(role);
    // NCCL's usual clusters of four blocks might not fit the pairs of SMs that a GEMM leaves.
    config.cgaClusterSize = 2;
    check(ncclCommInitRankConfig(&communicator_, size(), id, rank(), &config));
  }

  ~NcclCommunicator() override {
    // While an exception unwinds the stack the peers may never arrive, and the process ends anyway.
    if (std::uncaught_exceptions() > 0) return;
    const Activity::Wait wait(activity_, "disconnecting " + members_);
    ncclCommDestroy(communicator_);
  }

  /// Returns any error that NCCL's own threads have found, such as a peer closing its connection.
  std::optional<Error> asynchronous_error() const {
    ncclResult_t result = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_, &result));
    if (result == ncclSuccess || result == ncclInProgress) return std::nullopt;
    return error_from(result);
  }

 private:
  Error error_from(ncclResult_t result) const {
    const bool lost = result == ncclRemoteError || result == ncclSystemError;
    return {lost ? ExitCode::lost : ExitCode::failed,
            fmt::format("NCCL failed among {}: {}. {} Set NCCL_DEBUG=WARN to learn more.", members_,
                        ncclGetErrorString(result), ncclGetLastError(communicator_))};
  }

  void check(ncclResult_t result) const {
    if (result != ncclSuccess) throw error_from(result);
  }

  void launch(Stream& stream, Operation operation, const std::function<void()>& call) {
    std::string& name = names_[operation];
    if (name.empty()) name = fmt::format("{} among {}", name_of(operation), members_);
    calls_.launch(stream, name, call);
  }

  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& part) override {
    launch(stream, operation, [&] {
      if (operation == Operation::all_reduce) {
        check(ncclAllReduce(whole.data, whole.data, whole.size(), type_of(whole), ncclSum,
                            communicator_, native(stream)));
      } else if (operation == Operation::reduce_scatter) {
        check(ncclReduceScatter(whole.data, part.data, part.size(), type_of(whole), ncclSum,
                                communicator_, native(stream)));
      } else {
        check(ncclAllGather(part.data, whole.data, part.size(), type_of(whole), communicator_,
                            native(stream)));
      }
    });
  }

  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override {
    launch(stream, Operation::exchange, [&] {
      check(ncclGroupStart());
      for (const auto& [peer, tensor] : sends) {
        check(ncclSend(tensor.data, tensor.size(), type_of(tensor), peer, communicator_,
                       native(stream)));
      }
      for (const auto& [peer, tensor] : receives) {
        check(ncclRecv(tensor.data, tensor.size(), type_of(tensor), peer, communicator_,
                       native(stream)));
      }
      check(ncclGroupEnd());
    });
  }

  Activity& activity_;
  NcclCalls& calls_;
  std::string members_;
  std::map<Operation, std::string> names_;
  ncclComm_t communicator_ = nullptr;
};

class NcclNetwork final : public Network {
 public:
  NcclNetwork(World& world, Device& device)
      : world_(world), device_(device), calls_(world.activity()) {
    // Otherwise NCCL would connect, and allocate memory, when each algorithm is first used.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    // NCCL lets ranks share a GPU if they claim different hosts.
    const char* const claimed_host = std::getenv("NCCL_HOSTID");
    // In that case, or when told so, it does not map the memory of a peer's GPU.
    const char* const no_p2p = std::getenv("NCCL_P2P_DISABLE");
    const bool maps_peers = claimed_host == nullptr && (no_p2p == nullptr || *no_p2p == '0');
    check_gpu_assignment(world, (claimed_host != nullptr ? claimed_host : "") + device.gpu_id(),
                         maps_peers ? accessible_gpus() : 0);
    device.set_wait_check([this] { check(); });
  }

  ~NcclNetwork() override {
    try {
      if (std::uncaught_exceptions() == 0) device_.synchronize();
    } catch (const Error& error) {
      world_.abort(error);
    }
    device_.set_wait_check({});
    world_.activity().device_waits_in({});
  }

  void start_timing() override { calls_.start_timing(); }

  double stop_timing() override {
    device_.synchronize();
    return calls_.stop_timing();
  }

 private:
  std::unique_ptr<Communicator> create(const Group& group, Stream::Role role) override {
    device_.synchronize();
    auto communicator = std::make_unique<NcclCommunicator>(world_, calls_, group, role);
    communicators_.push_back(communicator.get());
    return communicator;
  }

  /// The first message to a peer, however small, makes NCCL set up all channels to that peer.
  void link(Communicator& group, Links links) override {
    // The arena is not used, because its allocations must be the same as in the dry run.
    void* memory = nullptr;
    cuda::check(cudaMalloc(&memory, group.size()), "allocate GPU memory");
    const cuda::Owned<void*, cudaFree> owner(memory);
    const Tensor bytes = Tensor::over(memory, DType::u8, group.size(), 1);

    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int distance = 1; distance < group.size(); ++distance) {
      if (links == Links::ring && distance != 1 && distance != group.size() - 1) continue;
      const int peer = (group.rank() + distance) % group.size();
      sends.push_back({peer, bytes.row_range(group.rank(), 1)});
      receives.push_back({peer, bytes.row_range(peer, 1)});
    }
    device_.synchronize();
    group.exchange(device_.compute(), sends, receives);
    device_.synchronize();
    calls_.poll();
  }

  /// Aborts instead of throwing, because destructors could block on the failed collective.
  void check() {
    for (const NcclCommunicator* communicator : communicators_) {
      if (const auto error = communicator->asynchronous_error()) world_.abort(*error);
    }
    calls_.poll();
  }

  World& world_;
  Device& device_;
  NcclCalls calls_;
  std::vector<const NcclCommunicator*> communicators_;
};

}  // namespace

std::unique_ptr<Network> make_network(World& world, Device& device) {
  return std::make_unique<NcclNetwork>(world, device);
}

}  // namespace weft
