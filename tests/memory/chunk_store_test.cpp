// The chunk store without a model, on four ranks. All values are small integers, so sums are exact.
#include "memory/chunk_store.h"

#include <array>
#include <map>
#include <memory>

#include "kernels/convert.h"
#include "kernels/dry_listener.h"
#include "parallel/counting_network.h"
#include "tests/support/catch.h"
#include "tests/support/four_ranks.h"
#include "tests/support/toy_rule.h"

namespace weft {
namespace {

using namespace four_ranks;

constexpr int64_t width = 256;  // It needs no padding on four ranks.

/// One unit of four rows, each of which is trained in a different way.
struct Rows {
  Rows() {
    table.begin_unit(0);
    declare("matrix", {});
    declare("table", {.role = ParameterRole::embedding});
    declare("frozen", {.frozen = true});
    declare("buffer", {.role = ParameterRole::buffer});
  }

  void declare(const std::string& name, ParameterSpec spec) {
    spec.rows = 1;
    spec.cols = width;
    spec.parts = {{.tensor = {name, {1, width}}, .box = {0, 0, 1, width}}};
    by_name[name] = &table.declare(std::move(spec));
  }

  ParameterTable table;
  std::map<std::string, Parameter*> by_name;
};

/// `factor` times 0, 1, 2, 0, 1, 2 and so on, which tells the shards of a row apart.
std::vector<float> pattern(int factor) {
  std::vector<float> values(width);
  for (int index = 0; index < width; ++index)
    values[index] = static_cast<float>(index % 3 * factor);
  return values;
}

void upload(std::vector<float> values, int64_t first, const Tensor& to) {
  device->compute().transfer(Tensor::over(values.data() + first, DType::fp32, 1, to.cols), to);
  device->compute().synchronize();
}

std::vector<float> download(const Tensor& from) {
  std::vector<float> raw(from.cols);
  std::vector<float> values(from.cols);
  const Tensor copy = Tensor::over(raw.data(), from.dtype, 1, from.cols);
  device->synchronize();
  device->compute().transfer(from, copy);
  device->compute().synchronize();
  host::convert(copy, Tensor::over(values.data(), DType::fp32, 1, from.cols));
  return values;
}

/// The sum over all ranks of what each owns of one row.
std::vector<float> gathered(const ChunkStore& store, std::string_view field,
                            const std::string& row) {
  std::vector<double> sum(width);
  for (const Segment& segment : store.owned_segments(field)) {
    if (segment.tensor.name != row) continue;
    std::ranges::copy(download(segment.values), sum.begin() + segment.box.col);
  }
  world->sum(sum);
  return {sum.begin(), sum.end()};
}

ChunkOptions options_with(const MemoryOptions& memory) {
  return {.memory = memory,
          .dtype = DType::bf16,
          .rules = testing::toy_rules({.name = "sgd", .momentum = 0.5, .weight_decay = 0})};
}

TEST_CASE("each role follows its own rule, under any sharding and placement") {
  const int zero = GENERATE(0, 1, 2, 3);
  const int shard_ranks = GENERATE(0, 1, 2);
  const DType reduce_dtype = GENERATE(DType::fp32, DType::bf16);
  ChunkOptions options =
      options_with({.zero = zero, .shard_ranks = shard_ranks, .reduce_dtype = reduce_dtype});
  options.device_chunks = world->rank();  // Replicas may place a chunk differently.
  CAPTURE(zero, shard_ranks, name_of(reduce_dtype));
  Rows rows;
  ChunkStore store(rows.table.units(), options, *device, *network,
                   Mesh({.data = 4}, world->rank()));
  store.fill(Field::master, [](const ParameterSpec&, const Segment& segment) {
    upload(pattern(100), segment.box.col, segment.values);
  });
  store.fill("gradient_sum", {});
  store.fill("momentum_buffer", {});
  store.share_weights();

  // Each step's gradient is the pattern times 2 * (1 + 2 + 3 + 4).
  for (int step = 1; step <= 2; ++step) {
    kernels::fill(device->compute(), 0, store.squares());
    for (const bool last : {false, true}) {
      const Visit visit{.backward = true, .last_micro_batch = last};
      store.acquire(visit);
      const Buffer gradient = device->compute().allocate(DType::fp32, 1, width);
      upload(pattern(world->rank() + 1), 0, gradient);
      for (const auto& [name, parameter] : rows.by_name) {
        CHECK(static_cast<bool>(parameter->gradient) == (name == "matrix" || name == "table"));
        if (parameter->gradient) kernels::add(device->compute(), gradient, parameter->gradient);
      }
      store.release(visit);
    }
    store.finish_gradients();
    std::array squares{0.0};
    device->compute().transfer(store.squares(), Tensor::over(squares.data(), DType::fp64, 1, 1));
    device->synchronize();
    world->sum(squares);
    CHECK(squares[0] == 2 * 85 * (20 * 20 + 40 * 40));
    store.update({.lr = 1, .count = step});
  }

  store.acquire({});
  const std::map<std::string, int> expected{
      {"matrix", 100 - 20 - 40}, {"table", 100 - 20 - 30}, {"frozen", 100}, {"buffer", 100}};
  for (const auto& [name, factor] : expected) {
    CAPTURE(name);
    CHECK(download(rows.by_name.at(name)->value) == pattern(factor));
    CHECK(gathered(store, Field::master, name) == pattern(factor));
    CHECK(gathered(store, "gradient_sum", name) == pattern(name == "matrix" ? 40 : 0));
    CHECK(gathered(store, "momentum_buffer", name) == pattern(name == "table" ? 30 : 0));
  }
  store.release({});
  device->synchronize();
}

TEST_CASE("a store holds what the rules declare, and only the weights of what is not trained") {
  const int shard_ranks = GENERATE(1, 2, 4);
  Device dry({.dry = true});
  CountingNetwork counting(3);
  const Rows rows;
  const ChunkStore store(rows.table.units(), options_with({.zero = 3, .shard_ranks = shard_ranks}),
                         dry, counting, Mesh({.data = 4}, 3));
  const int64_t held = width / shard_ranks;
  CHECK(store.summary().device.weights == held * 4 * 2);
  CHECK(store.summary().device.gradients == held * 2 * 4);
  CHECK(store.summary().device.optimizer == held * ((4 + 2) + (4 + 4)));
  if (shard_ranks == 2) CHECK(counting.traffic().groups == std::vector<Group>{{2, 3}, {1, 3}});
}

/// Counts the work of the host that a GPU could overtake with a transfer. A CPU never does.
struct HostRaces final : DryListener {
  void launch(Stream::Role /*role*/, std::string_view kernel, Cost /*cost*/) override {
    is_transferring = is_transferring || kernel == "transfer";
  }
  void work_on_host(Cost /*cost*/) override { ++(is_transferring ? racing : safe); }
  Event record(Stream::Role /*role*/) override { return {std::make_shared<int>()}; }
  void wait(Stream::Role /*role*/, const Event& /*event*/) override {}
  void synchronize(const Event& /*event*/) override { is_transferring = false; }
  void open_region(std::string_view /*name*/) override {}
  void close_region() override {}

  bool is_transferring = false;
  int racing = 0;
  int safe = 0;
};

TEST_CASE("the checksums of offloaded shards wait until a fill has arrived") {
  HostRaces races;
  Device dry({.dry = true});
  listen_to(dry, races);
  CountingNetwork counting(0);
  ChunkOptions options = options_with({});
  options.device_chunks = 0;
  options.audits = true;
  const Rows rows;
  ChunkStore store(rows.table.units(), options, dry, counting, Mesh({.data = 4}, 0));
  store.fill(Field::master, {});
  store.settle_checksums(true);
  CHECK(races.racing == 0);
  CHECK(races.safe > 0);
}

}  // namespace
}  // namespace weft
