// Tests what needs no MPI: the mesh, the dry run's network and the watchdog's decisions.
#include "kernels/device.h"
#include "parallel/activity.h"
#include "parallel/traffic_check.h"
#include "tests/support/catch.h"

namespace weft {
namespace {

TEST_CASE("a mesh's groups") {
  const Mesh mesh({.pipeline = 3, .data = 2, .context = 2, .tensor = 4}, 38);
  CHECK(mesh.tensor_group() == Group{36, 37, 38, 39});
  CHECK(mesh.context_group() == Group{34, 38});
  CHECK(mesh.pipeline_group() == Group{6, 22, 38});
  CHECK(mesh.replica_group({}) == Group{34, 38, 42, 46});
  CHECK(mesh.replica_group({.tensor_ranks = 2}) == Group{34, 35, 38, 39, 42, 43, 46, 47});
  CHECK(mesh.replica_group({.both_ends = true}) == Group{2, 6, 10, 14, 34, 38, 42, 46});
  CHECK(Mesh({.data = 2}, 1).replica_group({.both_ends = true}) == Group{0, 1});
}

struct DryRank {
  int rank;
  CountingNetwork& network;
  Stream& stream;
  Tensor tensor;
};

std::vector<Traffic> record(int ranks, const std::function<void(const DryRank&)>& program) {
  Device device({.dry = true});
  const Buffer buffer = device.compute().allocate(DType::bf16, 1, 64);
  std::vector<Traffic> all;
  for (int rank = 0; rank < ranks; ++rank) {
    CountingNetwork network(rank);
    program({rank, network, device.stream(Stream::Role::state), buffer});
    all.push_back(network.traffic());
  }
  return all;
}

TEST_CASE("a counting network records calls, with world ranks as peers") {
  const Traffic traffic = record(4, [](const DryRank& self) {
    if (self.rank != 3) return;
    self.network.connect({3}).all_reduce(self.stream, self.tensor);
    Communicator& pair = self.network.connect({1, 3});
    pair.all_gather(self.stream, self.tensor.col_range(32, 32), self.tensor);
    pair.all_to_all(self.stream, self.tensor.reshaped(2, 32), self.tensor.reshaped(2, 32));
  })[3];
  CHECK(traffic.groups == std::vector<Group>{{1, 3}});
  REQUIRE(traffic.order.size() == 3);
  CHECK(traffic.call(0).operation == Operation::connect);
  CHECK(traffic.call(1).operation == Operation::all_gather);
  CHECK(traffic.call(1).role == Stream::Role::state);
  CHECK(traffic.call(1).bytes == 128);
  CHECK(traffic.call(2).bytes == 64);
  REQUIRE(traffic.call(2).receives.size() == 1);
  CHECK(traffic.call(2).receives[0].peer == 1);
}

TEST_CASE("the traffic of 1,024 ranks is shown to match") {
  CHECK_NOTHROW(check_traffic(record(1024, [](const DryRank& self) {
    const Mesh mesh({.pipeline = 8, .data = 16, .tensor = 8}, self.rank);
    const Message next{(mesh.stage() + 1) % 8, self.tensor};
    const Message before{(mesh.stage() + 7) % 8, self.tensor};
    self.network.connect(mesh.tensor_group())
        .reduce_scatter(self.stream, self.tensor, self.tensor.col_range(0, 8));
    self.network.connect(mesh.pipeline_group()).exchange(self.stream, {&next, 1}, {&before, 1});
    self.network.connect(mesh.replica_group({})).all_reduce(self.stream, self.tensor);
  })));
}

TEST_CASE("faults in traffic are found") {
  const auto sizes_differ = [](const DryRank& self) {
    self.network.connect({0, 1}).all_reduce(self.stream, self.tensor.col_range(0, 1 + self.rank));
  };
  CHECK_THROWS_WITH(check_traffic(record(2, sizes_differ)), ContainsSubstring("mismatch"));

  const auto one_skips = [](const DryRank& self) {
    Communicator& all = self.network.connect({0, 1, 2});
    if (self.rank != 1) all.all_reduce(self.stream, self.tensor);
  };
  CHECK_THROWS_WITH(check_traffic(record(3, one_skips)), ContainsSubstring("rank 1 has finished"));

  const auto orders_cross = [](const DryRank& self) {
    const Group pairs[] = {{0, 1}, {1, 2}, {0, 2}};
    self.network.connect(pairs[self.rank]);
    self.network.connect(pairs[(self.rank + 2) % 3]);
  };
  CHECK_THROWS_WITH(check_traffic(record(3, orders_cross)), ContainsSubstring("deadlock"));

  const auto both_send_first = [](const DryRank& self) {
    const Message other{1 - self.rank, self.tensor};
    self.network.connect({0, 1}).exchange(self.stream, {&other, 1}, {});
    self.network.connect({0, 1}).exchange(self.stream, {}, {&other, 1});
  };
  CHECK_THROWS_WITH(check_traffic(record(2, both_send_first)), ContainsSubstring("deadlock"));

  const auto messages_differ = [](const DryRank& self) {
    const Message other{1 - self.rank, self.tensor.col_range(0, 1 + self.rank)};
    self.network.connect({0, 1}).exchange(self.stream, {&other, 1}, {&other, 1});
  };
  CHECK_THROWS_WITH(check_traffic(record(2, messages_differ)),
                    ContainsSubstring("bytes of bf16 where"));
}

TEST_CASE("only declared work counts as progress, and old news of the device does not hide it") {
  Activity activity;
  const auto progresses = [&] {
    const int64_t before = activity.pulse(-1).progress;  // Any use of the processor is enough.
    return activity.pulse(-1).progress > before;
  };
  activity.device_waits_in("a sum");
  CHECK_FALSE(progresses());
  CHECK(activity.pulse(-1).waiting_in == "a sum");

  const Activity::Work work(activity);
  CHECK(progresses());
  activity.device_waits_in("a sum");
  CHECK(activity.pulse(-1).waiting_in == "a sum");

  const Activity::Wait wait(activity, "a barrier");
  CHECK_FALSE(progresses());
  CHECK(activity.pulse(-1).waiting_in == "a barrier");
}

TEST_CASE("the roster names who holds a job up") {
  const std::vector<std::string> hosts{"a", "a", "b"};
  Roster roster(hosts);
  roster.hear(0, {1, "a sum"}, 1);
  roster.hear(1, {1, "a sum"}, 1);
  roster.hear(2, {1, ""}, 1);
  CHECK_FALSE(roster.silence(10, 10));
  CHECK_FALSE(roster.standstill(10, 10));

  roster.hear(0, {1, "a sum"}, 12);
  roster.hear(1, {1, "a sum"}, 12);
  CHECK(roster.silence(12, 10).value_or("") ==
        "no sign of life from rank 2 on host b for 10.0 s: dead, frozen or cut off. "
        "Waiting: rank 0 on host a and 1 more in a sum.");

  roster.hear(2, {1, ""}, 12);
  CHECK_FALSE(roster.silence(12, 10));
  CHECK_THAT(roster.standstill(12, 10).value_or(""),
             ContainsSubstring("rank 2 on host b did not arrive"));

  roster.hear(2, {1, "a barrier"}, 12);
  CHECK_THAT(roster.standstill(12, 10).value_or(""),
             ContainsSubstring("Waiting: rank 2 on host b in a barrier; rank 0"));

  roster.hear(2, {2, ""}, 13);
  CHECK_FALSE(roster.standstill(20, 10));

  roster.hear(0, {1, ""}, 99);
  roster.hear(1, {1, ""}, 99);
  CHECK_FALSE(roster.standstill(99, 10));
}

}  // namespace
}  // namespace weft
