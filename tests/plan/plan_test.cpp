// Checks the planner's parts against closed formulas and plain loops.
#include <random>

#include "architecture/inventory.h"
#include "hub/config_text.h"
#include "parallel/affinity.h"
#include "plan/calibration.h"
#include "plan/occupancy.h"
#include "plan/search.h"
#include "tests/support/catch.h"

namespace weft {
namespace {

// A head this small leaves the stages equal.
const char* const llama = R"({"model_type": "llama", "hidden_size": 4096, "vocab_size": 8,
    "num_attention_heads": 32, "num_hidden_layers": 8, "intermediate_size": 11008})";
constexpr double endless = 1e18;

Job job_for(const Layout& layout, int64_t micro_batches) {
  return {.options = {.config = parse_model_config(llama),
                      .layout = layout,
                      .precision = DType::bf16,
                      .sequence_length = 4096,
                      .micro_batches = micro_batches,
                      .rules = update_rules({})},
          .machine = make_machine("h100", "ib-ndr", DType::bf16, layout.ranks())};
}

const LinkBytes& sent_for(const JobPlan& plan, Purpose purpose, int stage = 0) {
  return plan.traffic[stage].by_purpose[purpose];
}

/// The first of the tightest gaps between `taken`, which maps offsets to sizes, or else their end.
int64_t best_fit(const std::map<int64_t, int64_t>& taken, int64_t bytes) {
  std::vector<std::pair<int64_t, int64_t>> gaps;
  int64_t end = 0;
  for (const auto& [offset, size] : taken) {
    if (offset - end >= bytes) gaps.emplace_back(offset - end, end);
    end = offset + size;
  }
  return gaps.empty() ? end : std::ranges::min(gaps).second;
}

}  // namespace

TEST_CASE("the arena places buffers as a plain search for the tightest gap does") {
  std::mt19937 random(0);
  Arena arena;
  auto* const base = arena.allocate(DType::u8, 1, 1).as<std::byte>();
  std::vector<Buffer> buffers(GENERATE(2, 60));
  std::map<int64_t, int64_t> taken;
  for (int turn = 0; turn < 5000; ++turn) {
    Buffer& buffer = buffers[random() % buffers.size()];
    if (buffer) {
      taken.erase(buffer.as<std::byte>() - base);
      buffer = {};
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random() % 6) * Arena::alignment;
    const int64_t expected = best_fit(taken, bytes);
    buffer = arena.allocate(DType::u8, 1, bytes);
    REQUIRE(buffer.as<std::byte>() - base == expected);
    taken[expected] = bytes;
  }
}

TEST_CASE("a run and a plan find the same data sheet") {
  const std::pair<const char*, const char*> names[] = {{"h100", "NVIDIA H100 80GB HBM3"},
                                                       {"h100-pcie", "NVIDIA H100 PCIe"},
                                                       {"h200", "NVIDIA H200"},
                                                       {"gh200", "NVIDIA GH200 480GB"},
                                                       {"b200", "NVIDIA B200"},
                                                       {"a100", "NVIDIA A100-SXM4-80GB"},
                                                       {"a100-40gb", "NVIDIA A100-SXM4-40GB"},
                                                       {"l40s", "NVIDIA L40S"}};
  CHECK(std::size(names) + 1 == gpu_names().size());
  const DType dtype = GENERATE(DType::fp32, DType::bf16);
  for (const auto& [option, from_driver] : names) {
    CAPTURE(option);
    CHECK(peak_flops_of(from_driver, dtype) > 0);
    CHECK(peak_flops_of(from_driver, dtype) == make_machine(option, "ib-ndr", dtype, 1).flops);
  }
  CHECK(peak_flops_of("NVIDIA H100 PCIe", DType::bf16) == 756e12);
  CHECK(peak_flops_of("NVIDIA RTX A1000", dtype) == 0);
}

TEST_CASE("over free links, the bubble is the textbook's") {
  const int stages = GENERATE(2, 4);
  const int virtual_stages = GENERATE(1, 2);
  const int micro_batches = GENERATE(4, 16);
  Job job = job_for({.pipeline = stages, .virtual_stages = virtual_stages}, micro_batches);
  // With free memory, the embedding and the last norm cost nothing.
  job.machine.node_bandwidth = job.machine.memory_bandwidth = endless;
  job.options.sequence_length = 32768;  // So that the update is nothing beside the passes.
  CHECK(plan_job(job).speed.bubble ==
        Approx((stages - 1.0) / (virtual_stages * micro_batches + stages - 1)).epsilon(0.02));
}

TEST_CASE("three micro-batches stand for a whole step") {
  Job job = job_for({.data = 16, .tensor = 2}, GENERATE(1, 2, 3, 9));
  job.options.memory = {.zero = GENERATE(1, 2, 3),
                        .placement = GENERATE(Placement::device, Placement::host)};
  const JobPlan plan = plan_job(job);
  const StageTimeline whole = time_stage(job, 0, plan.memory[0].device_chunks);
  double seconds = whole.before + whole.after;
  for (const auto& [task, pass_seconds] : whole.passes) seconds += pass_seconds;
  CHECK(plan.speed.step_seconds == Approx(seconds).epsilon(0.01));
}

TEST_CASE("traffic follows the formulas, on the link that it takes") {
  constexpr int micro_batches = 5;
  constexpr double rows_bytes = 4096 * 4096 * 2;
  const auto parameters = static_cast<double>(parameter_count(parse_model_config(llama)));

  SECTION("ZeRO sends fp32 gradients and bf16 weights round a ring that leaves each node once") {
    Job job = job_for({.data = 16}, micro_batches);
    const int zero = job.options.memory.zero = GENERATE(0, 1, 2);
    const double bytes_per_parameter[] = {2 * 4, 4 + 2, micro_batches * 4 + 2};
    const double bytes = parameters * bytes_per_parameter[zero] * 15 / 16;
    const LinkBytes sent = sent_for(plan_job(job), Purpose::state);
    CHECK(sent.network == Approx(bytes / 8).epsilon(0.001));
    CHECK(sent.node == Approx(bytes * 7 / 8).epsilon(0.001));
  }
  SECTION("a block gathers or sums its rows four times forward and six times backward") {
    const JobPlan plan = plan_job(job_for({.tensor = 4}, micro_batches));
    const double calls = 8 * 10 + 2 + 2;  // The embedding and the head have two each.
    CHECK(sent_for(plan, Purpose::tensor).node ==
          Approx(micro_batches * calls * rows_bytes * 3 / 4).epsilon(0.001));
    CHECK(plan.traffic[0].total().network == 0);
  }
  SECTION("a stage sends activations on and gradients back") {
    Job job = job_for({.pipeline = 4}, micro_batches);
    job.machine.ranks_per_node = 2;
    const JobPlan plan = plan_job(job);
    CHECK(sent_for(plan, Purpose::pipeline, 0).network == 0);
    CHECK(sent_for(plan, Purpose::pipeline, 1).node == micro_batches * rows_bytes);
    CHECK(sent_for(plan, Purpose::pipeline, 1).network == micro_batches * rows_bytes);
  }
  SECTION("context ranks exchange queries, keys, values and outputs, and then their gradients") {
    const JobPlan plan = plan_job(job_for({.context = 2}, micro_batches));
    CHECK(sent_for(plan, Purpose::context).node == micro_batches * 8 * 8 * rows_bytes / 4);
  }
  SECTION("each of a row's choices is sent four times, unless its expert is local") {
    Job job = job_for({.data = 4, .expert = 4}, micro_batches);
    job.options.config = parse_model_config(R"({"model_type": "mixtral", "num_hidden_layers": 3})");
    CHECK(sent_for(plan_job(job), Purpose::experts).node ==
          Approx(micro_batches * 3 * 2 * 4 * rows_bytes * 3 / 4).epsilon(0.001));
  }
  SECTION("offload takes gradients down and weights up") {
    Job job = job_for({}, micro_batches);
    job.options.memory.placement = Placement::host;
    const StepTraffic traffic = plan_job(job).traffic[0];
    CHECK(static_cast<double>(traffic.to_host) == Approx(4 * parameters).epsilon(0.001));
    CHECK(static_cast<double>(traffic.from_host) == Approx(2 * parameters).epsilon(0.001));
  }
}

TEST_CASE("sums hide behind the passes, until the link is what sets the pace") {
  Job job = job_for({.data = 2}, 8);
  job.options.memory.zero = 2;
  const JobPlan fast = plan_job(job);
  const double sending = fast.traffic[0].total().node / job.machine.node_bandwidth;
  CHECK(fast.exposed[Purpose::state] < sending / 100);
  // All that remains is that GEMMs do without 24 of the 132 SMs, for half as long again as the
  // sums.
  CHECK(fast.waiting_seconds() ==
        Approx(sending / node_link_efficiency * 1.5 * 24 / 132).epsilon(0.05));

  job.machine.node_bandwidth /= 1000;
  const double seconds = plan_job(job).speed.step_seconds;
  CHECK(seconds > 1000 * sending);
  CHECK(seconds < 1500 * sending);
}

TEST_CASE("a kernel with too few jobs leaves SMs idle") {
  CHECK(gemm_occupancy({8192, 8192, 8192}, 132) == 1);
  CHECK(gemm_occupancy({128, 128, 256}, 132) < 0.05);
  CHECK(gemm_occupancy({1, 8192, 8192}, 132) < 0.02);
  const AttentionShape one_head{.samples = 1, .length = 8192, .heads = 1, .kv_heads = 1};
  // The longest of its 64 jobs sees all keys, and an average one half of them.
  CHECK(attention_occupancy(one_head, false, true, 0.5, 132) == Approx(32.0 / 132));
  CHECK(attention_occupancy(one_head, true, true, 0.5, 132) > 0.9);
  CHECK(attention_occupancy({1, 8192, 32, 8}, false, true, 0.5, 132) == 1);
}

TEST_CASE("calibration names a slow GPU, a slow link and sockets") {
  const RankRates sound{.gemm_flops = 7e14, .network = {{4e10, 4e10, 4e10, 4e10, 4e10}, 4e-6}};
  Calibration calibration{
      .hosts = {"a", "a", "b", "b"},
      .ranks = {4, sound},
      .transports = {4, parse_nccl_log("a:1 NCCL INFO Using network IB\nmore")}};
  CHECK(calibration.transports[0].network == "IB");
  CHECK(calibration_warnings(calibration).empty());

  calibration.ranks[1].gemm_flops = 5e14;
  calibration.ranks[2].network.bandwidths.back() = 2e10;
  calibration.transports[3] = parse_nccl_log("b:2 NCCL INFO Using network Socket\n");
  const std::vector<std::string> warnings = calibration_warnings(calibration);
  REQUIRE(warnings.size() == 3);
  CHECK(warnings[0].starts_with("rank 1 on host a is slow: its GEMM"));
  CHECK(warnings[1].starts_with("rank 2 on host b is slow: its send-receive between nodes"));
  CHECK(warnings[2].starts_with("NCCL has fallen back to TCP sockets on host b."));
}

TEST_CASE("a rank is bound near its GPU, unless that overrules a launcher or crowds threads") {
  const Cores job{1, 2, 3, 4, 5, 6};
  std::vector<RankCores> node{{job, {0, 1, 2, 3}, 3}, {job, {4, 5, 6, 7}, 3}};
  CHECK(choose_cores(node, 0) == Cores{1, 2, 3});
  CHECK(choose_cores(node, 1) == Cores{4, 5, 6});
  SECTION("both GPUs are on one socket") { node[1].near_gpu = node[0].near_gpu; }
  SECTION("the launcher has bound a rank") { node[1].allowed = {4, 5}; }
  SECTION("the GPU's place is unknown") { node[0].near_gpu = {}; }
  CHECK(!choose_cores(node, 0));
}

TEST_CASE("the search finds what trying every layout finds") {
  Job job = job_for({}, 1);
  job.options.config.layers.resize(4);
  job.options.config.vocabulary = 32000;
  job.options.memory.chunk_bytes = int64_t{256} << 20;
  job.machine = make_machine("a100", "ethernet-100", DType::bf16, 4, 2);
  job.options.memory.limit_bytes = GENERATE(7, 10, 40) * (int64_t{1} << 30);
  const SearchSpace space{.ranks = 4, .global_batch = 8};
  const SearchResult found = search_layouts(job, space);

  double fastest = endless;
  for (const Choice& choice : list_choices(job, space)) {
    apply(choice, space.global_batch, job.options);
    const JobPlan plan = plan_job(job);
    if (plan.fits()) fastest = std::min(fastest, plan.speed.step_seconds);
  }
  CHECK(found.best.fits());
  CHECK(found.best.speed.step_seconds == Approx(fastest).epsilon(0.01));
  CHECK(found.dry_runs < found.considered / 4);
}

}  // namespace weft
