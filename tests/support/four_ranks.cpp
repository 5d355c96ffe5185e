#include "tests/support/four_ranks.h"

#include "tests/support/catch.h"

int main(int argc, char** argv) {
  using namespace weft;
  World world;
  try {
    if (world.size() != four_ranks::ranks) refuse("start these tests on four ranks");
    world.set_timeout(std::chrono::minutes(2));
    Device device({.node_rank = world.node_rank(), .node_ranks = world.node_size()});
    const auto network = make_network(world, device);
    four_ranks::world = &world;
    four_ranks::device = &device;
    four_ranks::network = network.get();
    return run_test_cases(argc, argv);
  } catch (const Error& error) {
    world.abort(error);
  }
}
