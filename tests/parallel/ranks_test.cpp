// Tests on four ranks. They run over MPI in a CPU build and over NCCL in a GPU build.
#include <algorithm>
#include <bit>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "parallel/launch_checks.h"
#include "parallel/network.h"
#include "parallel/slow_ranks.h"
#include "tests/support/catch.h"
#include "tests/support/four_ranks.h"
#include "tests/support/temporary_folder.h"

namespace weft {
namespace {

using Floats = std::vector<float>;
using Role = Stream::Role;

using namespace four_ranks;

Buffer upload(Floats values, DType dtype = DType::fp32) {
  const int64_t count = std::ssize(values);
  const Buffer staged = device->arena(Space::host).allocate(dtype, 1, count);
  const Tensor floats = Tensor::over(values.data(), DType::fp32, 1, count);
  dtype == DType::fp32 ? void(std::ranges::copy(values, staged.as<float>()))
                       : host::convert(floats, staged);
  Buffer buffer = device->compute().allocate(dtype, 1, count);
  device->compute().transfer(staged, buffer);
  device->synchronize();
  return buffer;
}

Floats download(const Tensor& tensor) {
  device->synchronize();
  const Buffer staged = device->arena(Space::host).allocate(tensor.dtype, 1, tensor.size());
  device->compute().transfer(tensor.flat(), staged);
  device->synchronize();
  if (tensor.dtype == DType::fp32) return {staged.as<float>(), staged.as<float>() + staged.size()};
  Floats values(tensor.size());
  host::convert(staged, Tensor::over(values.data(), DType::fp32, 1, tensor.size()));
  return values;
}

/// Small whole numbers, whose sums are exact in every type, summed over `members`.
Floats pattern(const Group& members, int64_t count, int64_t first = 0) {
  Floats values(count);
  for (const int rank : members) {
    for (int64_t i = 0; i < count; ++i)
      values[i] += static_cast<float>((first + i + 7 * rank) % 31);
  }
  return values;
}

/// Keeps Catch from printing a million elements.
bool holds(const Tensor& tensor, const Floats& expected) { return download(tensor) == expected; }

std::optional<AgreedError> error_from(const std::function<void()>& work) {
  try {
    world->agree(work);
    return std::nullopt;
  } catch (const AgreedError& error) {
    return error;
  }
}

TEST_CASE("the world reduces, broadcasts and gathers") {
  const int rank = world->rank();
  CHECK(world->node_size() == ranks);
  CHECK(world->node_rank() == rank);

  std::vector<int64_t> counts{int64_t{1} << 40, rank};
  world->sum(counts);
  CHECK(counts == std::vector<int64_t>{int64_t{1} << 42, 6});
  counts = {rank, -rank};
  world->max(counts);
  CHECK(counts == std::vector<int64_t>{3, 0});
  CHECK(world->any(rank == 2));
  CHECK_FALSE(world->any(false));

  std::vector<double> order_matters{std::array{1e16, 1.0, -1e16, 0.1}[rank]};
  world->sum(order_matters);
  const std::string bits = std::to_string(std::bit_cast<uint64_t>(order_matters[0]));
  CHECK(world->gather(bits) == std::vector(ranks, bits));

  const std::string text("a\0b", 3);
  CHECK(world->broadcast(rank == 2 ? text : "other", 2) == text);
  CHECK(world->broadcast("").empty());
  CHECK(world->gather(std::string(rank, 'x')) == std::vector<std::string>{"", "x", "xx", "xxx"});
}

TEST_CASE("the world sends bytes") {
  for (const int64_t count : {0, 1, 1 << 18, 700'001}) {
    Floats values = pattern({world->rank()}, count);
    if (world->rank() == 3) world->send(1, std::as_bytes(std::span(values)));
    if (world->rank() != 1) continue;
    world->receive(3, std::as_writable_bytes(std::span(values)));
    CHECK(std::ranges::equal(values, pattern({3}, count)));
  }
}

TEST_CASE("ranks agree on an error") {
  const int rank = world->rank();
  CHECK_FALSE(error_from([] {}));

  const auto some = error_from([&] {
    if (rank == 2) refuse("no file");
    if (rank == 3) report_lost("no link");
  });
  REQUIRE(some);
  CHECK(some->code() == ExitCode::bad_input);
  CHECK(some->what() == "rank 2 on host " + world->host_of(2) + ": no file");

  const auto all = error_from([&] { throw std::logic_error(std::to_string(rank)); });
  REQUIRE(all);
  CHECK(all->code() == ExitCode::failed);
  CHECK(all->what() == std::string("0"));

  const auto nested = error_from([&] {
    if (rank == 1) fail("before the inner one");
    world->agree([] {});
  });
  REQUIRE(nested);
  CHECK_THAT(nested->what(), ContainsSubstring("before the inner one"));
}

TEST_CASE("ranks that share a GPU are refused") {
  CHECK_NOTHROW(check_gpu_assignment(*world, std::to_string(world->rank()), ranks));
  CHECK_THROWS_WITH(check_gpu_assignment(*world, std::to_string(world->rank() % 3), 3),
                    ContainsSubstring("ranks 0 and 3"));
}

TEST_CASE("ranks that are confined to their own GPU are told the cure") {
  const std::string gpu = std::to_string(world->rank());
  const testing::TemporaryFolder devices;
  CHECK_NOTHROW(check_gpu_assignment(*world, gpu, accessible_gpus(devices.path())));
  devices.write("nvidia" + gpu, "");
  devices.write("nvidiactl", "");
  CHECK_THROWS_WITH(
      check_gpu_assignment(*world, gpu, accessible_gpus(devices.path())),
      ContainsSubstring("only 1 of the 4 GPUs") && ContainsSubstring("--gpu-bind=none"));
}

TEST_CASE("collectives, in groups that not every rank joins") {
  const Group group = GENERATE(Group{0, 1, 2, 3}, Group{0, 2, 3}, Group{1});
  const auto [dtype, part, role] =
      GENERATE(table<DType, int64_t, Role>({{DType::fp32, 0, Role::compute},
                                            {DType::fp32, 1, Role::state},
                                            {DType::fp32, 300'007, Role::compute},
                                            {DType::bf16, 333, Role::activations},
                                            {DType::fp16, 5, Role::compute}}));
  if (std::ranges::count(group, world->rank()) == 0) return;
  Communicator& members = network->connect(group);
  Stream& stream = device->stream(role);
  const int64_t whole = part * members.size();
  const int64_t first = part * members.rank();
  const Group self{world->rank()};

  for (const int64_t count : {part, whole + 1}) {
    const Buffer summed = upload(pattern(self, count), dtype);
    members.all_reduce(stream, summed);
    CHECK(holds(summed, pattern(group, count)));
  }

  const Buffer terms = upload(pattern(self, whole), dtype);
  const Buffer apart = upload(Floats(part), dtype);
  members.reduce_scatter(stream, terms, apart);
  CHECK(holds(apart, pattern(group, part, first)));
  CHECK(holds(terms, pattern(self, whole)));

  const Buffer gathered = upload(Floats(whole), dtype);
  members.all_gather(stream, apart, gathered);
  CHECK(holds(gathered, pattern(group, whole)));

  members.reduce_scatter(stream, terms, terms.col_range(first, part));
  members.all_gather(stream, terms.col_range(first, part), terms);
  CHECK(holds(terms, pattern(group, whole)));
}

TEST_CASE("calls on different streams keep their order") {
  Communicator& all = network->connect({0, 1, 2, 3});
  const Buffer first = upload(Floats(100'000, 1));
  const Buffer second = upload(Floats(100'000, 2));
  all.all_reduce(device->stream(Role::state), first);
  all.all_reduce(device->compute(), second);
  CHECK(holds(first, Floats(100'000, 4)));
  CHECK(holds(second, Floats(100'000, 8)));
}

TEST_CASE("messages between two members match in order") {
  Communicator& all = network->connect({0, 1, 2, 3}, Network::Links::ring);
  const int next = (all.rank() + 1) % ranks;
  const int before = (all.rank() + ranks - 1) % ranks;
  const Buffer out = upload(pattern({all.rank()}, 600'000));
  const Buffer in = upload(Floats(600'000));
  const Buffer own = upload(Floats(3));
  const Message sends[] = {{next, out.col_range(0, 300'000)},
                           {all.rank(), out.col_range(0, 3)},
                           {next, out.col_range(0, 0)},
                           {next, out.col_range(300'000, 300'000)}};
  const Message receives[] = {{before, in.col_range(0, 300'000)},
                              {before, in.col_range(300'000, 300'000)},
                              {all.rank(), own}};
  all.exchange(device->stream(Role::activations), sends, receives);
  CHECK(holds(in, pattern({before}, 600'000)));
  CHECK(holds(own, pattern({all.rank()}, 3)));
}

TEST_CASE("all-to-all transposes runs of rows") {
  Communicator& all = network->connect({0, 1, 2, 3}, Network::Links::all_pairs);
  const Buffer from = upload(pattern({all.rank()}, 24));
  const Buffer to = upload(Floats(24));
  all.all_to_all(device->compute(), from.reshaped(8, 3), to.reshaped(8, 3));
  for (int peer = 0; peer < ranks; ++peer) {
    CHECK(holds(to.col_range(6 * peer, 6), pattern({peer}, 6, 6 * all.rank())));
  }
}

TEST_CASE("MPI adds 16-bit floats in fp32") {
  if (built_for_gpu()) {
    WARN("skipped: NCCL rounds at each hop");
    return;
  }
  const Buffer value = upload({world->rank() == 0  ? 256.F
                               : world->rank() < 3 ? 1.F
                                                   : 0.F},
                              DType::bf16);
  network->connect({0, 1, 2, 3}).all_reduce(device->compute(), value);
  CHECK(holds(value, {258}));
}

TEST_CASE("more than 2^31 elements in one call", "[.large]") {
  if (world->rank() > 1) return;
  const int64_t count = (int64_t{1} << 31) + 6;
  const Buffer whole = device->compute().allocate(DType::bf16, 1, count);
  const Tensor end = whole.col_range(count - 8, 8);
  const Buffer values = upload(pattern({world->rank()}, 8), DType::bf16);
  device->compute().transfer(values, end);
  network->connect({0, 1}).all_reduce(device->compute(), whole);
  CHECK(holds(end, pattern({0, 1}, 8)));
}

/// A network that reports whatever waiting time the test sets.
struct ScriptedNetwork : Network {
  double waited = 0;
  double stop_timing() override { return waited; }
  std::unique_ptr<Communicator> create(const Group& /*group*/, Role /*role*/) override {
    return nullptr;
  }
};

TEST_CASE("a rank is named once it has been slow for a while") {
  ScriptedNetwork script;
  const auto warnings = [&](const Layout& layout, const std::function<bool(int)>& is_slow) {
    SlowRanks watch(*world, script, layout);
    std::string all;
    for (int step = 1; step <= 40; ++step) {
      script.waited = is_slow(step) ? 0.1 : 0.6;
      if (const auto warning = watch.after_step(1))
        all += fmt::format("{}: {:.6};", step, *warning);
    }
    return all;
  };
  const int rank = world->rank();
  CHECK(warnings({.data = 4}, [&](int) { return rank == 2; }) == "30: rank 2;");
  CHECK(warnings({.data = 4}, [&](int step) { return rank == 2 && step != 20; }).empty());
  CHECK(warnings({.pipeline = 2, .data = 2}, [&](int) { return rank < 2; }).empty());
}

TEST_CASE("the network times its calls") {
  Communicator& all = network->connect({0, 1, 2, 3});
  const Buffer value = upload({1});
  network->start_timing();
  all.all_reduce(device->stream(Role::state), value);
  CHECK(network->stop_timing() > 0);
  network->start_timing();
  CHECK(network->stop_timing() == 0);
}

}  // namespace
}  // namespace weft
