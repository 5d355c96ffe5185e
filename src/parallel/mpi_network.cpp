// The network of a CPU build.
#include <exception>
#include <thread>

#include "kernels/device.h"
#include "parallel/mpi_communicator.h"
#include "parallel/network.h"

namespace weft {
namespace {

using namespace std::chrono_literals;

class MpiNetwork final : public Network {
 public:
  MpiNetwork(World& world, Device& device) : world_(world), device_(device) {}

  ~MpiNetwork() override {
    // While an exception unwinds the stack, the peers of unfinished transfers may never arrive.
    if (std::uncaught_exceptions() > 0 && !falls_idle()) world_.activity().abandon();
    try {
      device_.synchronize(queue_.last());
    } catch (const Error& error) {
      if (std::uncaught_exceptions() == 0) world_.abort(error);
    }
  }

  void start_timing() override { timing_from_ = seconds_so_far(); }
  double stop_timing() override { return seconds_so_far() - timing_from_; }

 private:
  std::unique_ptr<Communicator> create(const Group& group) override {
    device_.synchronize(queue_.last());
    return std::make_unique<MpiCommunicator>(world_, queue_, group);
  }

  double seconds_so_far() {
    device_.synchronize(queue_.last());
    return queue_.seconds();
  }

  bool falls_idle() const {
    for (auto waited = 0ms; waited < 2s && !queue_.idle(); waited += 10ms) {
      std::this_thread::sleep_for(10ms);
    }
    return queue_.idle();
  }

  World& world_;
  Device& device_;
  TransferQueue queue_;
  double timing_from_ = 0;
};

}  // namespace

std::unique_ptr<Network> make_network(World& world, Device& device) {
  return std::make_unique<MpiNetwork>(world, device);
}

}  // namespace weft
