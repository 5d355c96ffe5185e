// The arena, streams, the profile and dry runs.
#include <atomic>
#include <cstdlib>
#include <future>
#include <numeric>
#include <random>

#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/node.h"
#include "kernels/runtime/state.h"
#include "kernels/runtime/tuner.h"
#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;
using Role = Stream::Role;

namespace {

Arena::Slab heap_slab(int64_t bytes) {
  return {std::aligned_alloc(Arena::alignment, bytes), std::free};
}

/// Allocates and frees buffers of pseudo-random sizes, and returns whether the live ones were
/// always aligned and disjoint.
bool churn(Arena& arena) {
  std::mt19937 random(1);
  std::vector<Buffer> live(12);
  bool apart = true;
  for (int turn = 0; turn < 500; ++turn) {
    Buffer& fresh = live[random() % live.size()];
    fresh = arena.allocate(DType::u8, 1, static_cast<int64_t>(random() % 5000));
    const auto first = reinterpret_cast<intptr_t>(fresh.data);
    apart &= fresh && first % Arena::alignment == 0;
    for (const Buffer& other : live) {
      const auto start = reinterpret_cast<intptr_t>(other.data);
      if (&other != &fresh)
        apart &= start + other.bytes() <= first || first + fresh.bytes() <= start;
    }
  }
  return apart;
}

/// Issues one GEMM and attention's forward and backward passes to a dry device.
void run_layer(Device& dry, DType dtype, int64_t length) {
  Stream& compute = dry.compute();
  const Buffer x = compute.allocate(dtype, length, 64);
  const Buffer weight = compute.allocate(dtype, 192, 64);
  const Buffer fused = compute.allocate(dtype, length, 192);
  const Buffer log_sums = compute.allocate(DType::fp32, 2, length);
  const kernels::Qkv qkv{fused.col_range(0, 64), fused.col_range(64, 64), fused.col_range(128, 64)};
  const kernels::Attention attention{
      .samples = 1, .length = length, .heads = 2, .kv_heads = 2, .head_size = 32};
  kernels::gemm(compute, {.a = x, .b = weight, .transpose_b = true, .out = fused});
  const Region region(dry, "attention");
  kernels::attention_forward(compute, attention, qkv, x, log_sums);
  kernels::attention_backward(compute, attention, qkv, x, log_sums, x, qkv);
}

int64_t peak_of_layer(bool gpu, DType dtype, int64_t length) {
  Device dry({.dry = true, .gpu = gpu});
  run_layer(dry, dtype, length);
  return dry.arena(Space::device).peak_bytes();
}

}  // namespace

TEST_CASE("a slab of the counted peak holds the same requests", "[arena]") {
  Arena counting;
  CHECK(churn(counting));
  CHECK(counting.live_bytes() == 0);
  Arena real(heap_slab);
  real.reserve(counting.peak_bytes());
  CHECK(churn(real));
  CHECK(real.slab_count() == 1);
  CHECK(real.peak_bytes() == counting.peak_bytes());
}

TEST_CASE("an arena reuses gaps, and grows when it must", "[arena]") {
  Arena arena(heap_slab);
  arena.reserve(1024);
  Buffer first = arena.allocate(DType::fp32, 2, 64);
  const Buffer second = arena.allocate(DType::bf16, 1, 256);
  const void* gap = first.data;
  first = Buffer();
  const Buffer third = arena.allocate(DType::u8, 1, 300);
  CHECK(third.data == gap);
  const Buffer fourth = arena.allocate(DType::u8, 1, 1);
  CHECK(arena.slab_count() == 2);
  CHECK(arena.live_bytes() == 1024 + Arena::alignment);
  CHECK_THROWS_AS(arena.reserve(0), Error);
}

TEST_CASE("running out of memory names a cure", "[device]") {
  CHECK(device().free_bytes() > 0);
  CHECK(device().gpu_id().empty() != built_for_gpu());
  CHECK_THROWS_WITH(stream().allocate(DType::u8, 1 << 30, 1 << 28),
                    ContainsSubstring("memory") && ContainsSubstring("train.micro-batch"));
}

TEST_CASE("ranks share the cores unless OMP_NUM_THREADS decides", "[device]") {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const std::string before = setting != nullptr ? setting : "";
  setenv("OMP_NUM_THREADS", "3,2", 1);
  CHECK(threads_for_rank(100000) == 3);
  setenv("OMP_NUM_THREADS", "many", 1);
  CHECK_THROWS_WITH(threads_for_rank(1), ContainsSubstring("OMP_NUM_THREADS is 'many'"));
  unsetenv("OMP_NUM_THREADS");
  CHECK(threads_for_rank(100000) == 1);
  CHECK(threads_for_rank(2) <= threads_for_rank(1));
  if (!before.empty()) setenv("OMP_NUM_THREADS", before.c_str(), 1);
}

TEST_CASE("events order strided transfers across streams", "[stream]") {
  constexpr int64_t rows = 999;
  constexpr int64_t cols = 701;
  const Buffer source = device().arena(Space::host).allocate(DType::i32, rows, cols);
  const Buffer target = device().arena(Space::host).allocate(DType::i32, rows, cols - 2);
  const Buffer whole = stream().allocate(DType::i32, rows, cols);
  const Buffer wider = stream().allocate(DType::i32, rows, cols + 5);
  std::iota(source.as<int32_t>(), source.as<int32_t>() + source.size(), 0);
  Stream& upload = device().stream(Role::upload);
  Stream& download = device().stream(Role::download);
  upload.wait(stream());
  upload.transfer(source, whole);
  stream().wait(upload);
  stream().transfer(whole.col_range(1, cols - 2), wider.col_range(3, cols - 2));
  download.wait(stream());
  download.transfer(wider.col_range(3, cols - 2), target);
  device().synchronize(download.record());
  int64_t wrong = 0;
  for (int64_t i = 0; i < target.size(); ++i) {
    wrong += target.as<int32_t>()[i] != i / target.cols * cols + i % target.cols + 1;
  }
  CHECK(wrong == 0);
  CHECK_THROWS_AS(upload.transfer(source, wider), Error);
}

TEST_CASE("a CPU's side streams share one worker", "[stream]") {
  Stream& state = device().stream(Role::state);
  Stream& activations = device().stream(Role::activations);
  if (built_for_gpu()) {
    CHECK_THROWS_AS(state.enqueue([] {}), Error);
    return;
  }
  std::vector<int> order;
  SECTION("it keeps the order given, and overlaps the compute stream") {
    std::promise<void> go;
    state.enqueue([&] {
      go.get_future().wait();
      order.push_back(2);
    });
    activations.enqueue([&] { order.push_back(3); });
    stream().enqueue([&] { order.push_back(1); });
    go.set_value();
    stream().wait(activations);
    CHECK(order == std::vector{1, 2, 3});
  }
  SECTION("an error comes out of the next wait, and what followed it is dropped") {
    state.enqueue([] { report_lost("no peer"); });
    activations.enqueue([&] { order.push_back(1); });
    CHECK_THROWS_WITH(stream().wait(activations), "no peer");
    CHECK_NOTHROW(device().synchronize());
    CHECK(order.empty());
  }
  SECTION("the wait check can end a wait, and a stuck worker is given up") {
    std::promise<void> go;
    state.enqueue([&] { go.get_future().wait(); });
    device().set_wait_check([] { report_lost("timed out"); });
    CHECK_THROWS_WITH(state.synchronize(), "timed out");
    device().set_wait_check({});
    const std::unique_ptr<Backend> other = open_backend({}, 1);
    std::atomic<bool> released = false;
    other->enqueue(Role::state, [&] { released.wait(false); });
    CHECK_FALSE(other->settle(std::chrono::milliseconds(1)));
    released = true;
    released.notify_one();
    go.set_value();
    state.synchronize();
  }
}

TEST_CASE("a dry device counts work by region, and touches no memory", "[dry]") {
  Device dry({.dry = true, .gpu = GENERATE(false, true)});
  run_layer(dry, DType::bf16, 100);
  const Buffer on_host = dry.arena(Space::host).allocate(DType::fp32, 1 << 20, 1 << 20);
  const Buffer on_device = dry.compute().allocate(DType::fp32, 1 << 20, 1 << 20);
  for (int turn = 0; turn < 2; ++turn) dry.stream(Role::upload).transfer(on_host, on_device);
  {
    const Launch outer(dry.compute(), "outer", {.bytes = 7});
    const Launch inner(dry.compute(), "inner", {.bytes = 1});
  }
  dry.stream(Role::state).enqueue([] { fail("a dry stream ran"); });
  dry.synchronize();

  using Row = std::tuple<std::string, int64_t, int64_t, int64_t>;
  std::vector<Row> rows;
  for (const ProfileEntry& entry : dry.profile().take()) {
    rows.emplace_back(entry.region + "/" + entry.kernel, entry.calls, entry.cost.bytes,
                      entry.cost.flops);
  }
  constexpr int64_t attention_flops = 4 * 64 * (100 * 101 / 2);
  CHECK(rows ==
        std::vector<Row>{{"/gemm", 1, 2 * (100 * 64 + 192 * 64 + 100 * 192), 2 * 100 * 192 * 64},
                         {"/outer", 1, 7, 0},
                         {"/upload", 2, int64_t{8} << 40, 0},
                         {"attention/attention_backward", 1, 16 * 100 * 64, 2 * attention_flops},
                         {"attention/attention_forward", 1, 8 * 100 * 64, attention_flops}});
  CHECK(dry.profile().take().empty());
}

TEST_CASE("any build predicts a GPU's workspace, which is linear in the length", "[dry]") {
  const DType dtype = GENERATE(DType::fp32, DType::bf16);
  CHECK(peak_of_layer(true, dtype, 4096) > peak_of_layer(false, dtype, 4096));
  CHECK(peak_of_layer(true, dtype, 8 * 4096) <= 8 * peak_of_layer(true, dtype, 4096));
}

TEST_CASE("the profile times work on any stream", "[profile]") {
  const Buffer on_host = device().arena(Space::host).allocate(DType::u8, 1024, 1024);
  const Buffer on_device = stream().allocate(DType::u8, 1024, 1024);
  device().synchronize();
  device().state().options.profile = true;
  {
    const Region outer(device(), "outer");
    stream().transfer(on_host, on_device);
    const Region inner(device(), "inner");
    device().stream(Role::download).wait(stream());
    device().stream(Role::download).transfer(on_device, on_host);
  }
  device().state().options.profile = false;
  const std::vector<ProfileEntry> entries = device().profile().take();
  REQUIRE(entries.size() == 2);
  CHECK(entries[0].region + entries[0].kernel == "innerdownload");
  CHECK(entries[1].region + entries[1].kernel == "outertransfer");
  CHECK((entries[0].seconds > 0 && entries[1].seconds > 0));
}

TEST_CASE("the tuner tries each candidate, never waits, and keeps the fastest", "[tuner]") {
  /// A fake back end whose clock the test sets. Events up to the time `reached` have completed.
  struct Clock : Backend {
    static double time_of(const Event& event) { return *static_cast<double*>(event.handle.get()); }
    Event record_time(Role) override { return {std::make_shared<double>(now)}; }
    bool happened(const Event& event) override { return time_of(event) <= reached; }
    double seconds_between(const Event& a, const Event& b) override {
      return time_of(b) - time_of(a);
    }
    void synchronize(const Event&, const WaitCheck&) override { FAIL("the tuner waited"); }

    std::string name() const override { return {}; }
    int64_t free_bytes() const override { return 0; }
    Arena::Slab allocate(Space, int64_t) override { return {}; }
    Event record(Role) override { return {}; }
    void wait(Role, const Event&, const WaitCheck&) override {}
    void transfer(Role, const Tensor&, const Tensor&) override {}
    void enqueue(Role, std::function<void()>) override {}
    bool settle(std::chrono::milliseconds) noexcept override { return true; }

    double now = 0;
    double reached = 0;
  } clock;
  Tuner tuner(3);
  std::string chosen;
  for (int call = 0; call < 12; ++call) {
    if (call == 10) clock.reached = clock.now;
    tuner.run(clock, [&](int candidate) {
      chosen += std::to_string(candidate);
      const bool loads_its_kernel = call == 1;
      clock.now += candidate == 1 ? 2 + 50 * loads_its_kernel : 3;
    });
  }
  CHECK(chosen == "012012012011");
}
