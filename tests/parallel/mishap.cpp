// mishap NAME RANK: a small job in which that rank meets with that mishap.
#include <csignal>
#include <thread>

#include "kernels/device.h"
#include "parallel/network.h"
#include "parallel/world.h"

namespace weft {
namespace {

constexpr std::chrono::seconds timeout{2};

void work_for_two_timeouts() {
  const auto end = std::chrono::steady_clock::now() + 2 * timeout;
  while (std::chrono::steady_clock::now() < end) continue;
}

void run(World& world, std::string_view name, bool unlucky) {
  Device device({.node_rank = world.node_rank(), .node_ranks = world.node_size()});
  const auto network = make_network(world, device);
  Communicator& all =
      network->connect(Mesh({.data = world.size()}, world.rank()).replica_group({}));
  const Buffer tensor = device.compute().allocate(DType::fp32, 1, 1000);
  const auto sum = [&] { all.all_reduce(device.stream(Stream::Role::state), tensor); };
  const auto strikes = [&](std::string_view mishap) { return unlucky && name == mishap; };

  sum();
  device.synchronize();
  world.set_timeout(name == "error-in-transfer" ? 10 * timeout : timeout);
  if (strikes("freeze")) raise(SIGSTOP);
  if (strikes("error")) fail("the disk is on fire");
  if (strikes("error-in-transfer")) {
    const Message unwanted{0, tensor};
    all.exchange(device.stream(Stream::Role::state), {&unwanted, 1}, {});
    fail("the disk is on fire");
  }
  if (name != "freeze") {
    world.agree([&] {
      if (strikes("hang")) std::this_thread::sleep_for(100 * timeout);
      if (strikes("work")) work_for_two_timeouts();
      if (strikes("error-in-agree")) refuse("the file is missing");
      world.barrier();
    });
  }
  sum();
  device.synchronize();
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  weft::World world;
  try {
    if (argc != 3) weft::refuse("usage: mishap NAME RANK");
    weft::run(world, argv[1], std::to_string(world.rank()) == argv[2]);
    if (world.rank() == 0) std::puts("all ranks finished");
  } catch (const weft::Error& error) {
    world.abort(error);
  }
}
