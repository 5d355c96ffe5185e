// The network of a GPU build.
#include <cstdlib>
#include <exception>

#include "kernels/device.h"
#include "parallel/launch_checks.h"
#include "parallel/nccl_communicator.h"
#include "parallel/network.h"

namespace weft {
namespace {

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
  std::unique_ptr<Communicator> create(const Group& group) override {
    device_.synchronize();
    auto communicator = std::make_unique<NcclCommunicator>(world_, calls_, group);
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
