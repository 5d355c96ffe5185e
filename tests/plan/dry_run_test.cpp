// Runs the real engine on a dry device, so that any rank of any job can run in this process.
#include <map>
#include <numeric>
#include <random>

#include "architecture/inventory.h"
#include "architecture/layout_check.h"
#include "architecture/partition.h"
#include "hub/config_text.h"
#include "parallel/traffic_check.h"
#include "plan/job_plan.h"
#include "tests/support/catch.h"

namespace weft {
namespace {

const char* const odd_gpt2 = R"({"model_type": "gpt2", "n_embd": 32, "n_head": 8, "n_layer": 9,
    "n_positions": 16, "n_inner": 37, "vocab_size": 259})";
const char* const odd_qwen3 = R"({"model_type": "qwen3", "hidden_size": 24, "head_dim": 4,
    "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 9,
    "intermediate_size": 3, "vocab_size": 5})";
const char* const odd_deepseek = R"({"model_type": "deepseek", "hidden_size": 32,
    "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 9,
    "intermediate_size": 37, "moe_intermediate_size": 3, "n_routed_experts": 12,
    "n_shared_experts": 1, "num_experts_per_tok": 3, "first_k_dense_replace": 3, "vocab_size": 5})";
const char* const odd_gpt2_moe = R"({"model_type": "weft", "base_model_type": "gpt2", "n_embd": 32,
    "n_head": 8, "n_layer": 9, "n_positions": 16, "vocab_size": 259, "num_experts": 12,
    "num_experts_per_tok": 1, "moe_intermediate_size": 37})";
const char* const odd_bert = R"({"model_type": "bert", "hidden_size": 32, "num_attention_heads": 8,
    "num_hidden_layers": 9, "intermediate_size": 37, "max_position_embeddings": 16,
    "vocab_size": 5})";
const char* const mixtral = R"({"model_type": "mixtral", "num_hidden_layers": 4})";
const char* const llama_1b = R"({"model_type": "llama", "hidden_size": 2048,
    "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 16,
    "intermediate_size": 8192, "vocab_size": 128256, "tie_word_embeddings": true})";

EngineOptions options_for(const char* config, const Layout& layout) {
  return {.config = parse_model_config(config),
          .layout = layout,
          .precision = DType::bf16,
          .sequence_length = 7,
          .micro_batches = 3,
          .rules = update_rules({})};
}

constexpr unsigned first_seed_with_other_heads = 80;
constexpr unsigned first_seed_with_experts = 100;

EngineOptions random_options(unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&](std::vector<int> choices) { return choices[random() % choices.size()]; };
  EngineOptions options =
      options_for(seed % 2 == 0 ? odd_gpt2 : odd_qwen3, {.pipeline = pick({1, 2, 3, 4}),
                                                         .data = pick({1, 2, 3}),
                                                         .context = pick({1, 2}),
                                                         .tensor = pick({1, 2, 4}),
                                                         .virtual_stages = pick({1, 2})});
  options.micro_batches = pick({1, 2, 5});
  options.memory = {.zero = pick({0, 1, 2, 3}),
                    .chunk_bytes = pick({0, 4096, 1 << 20}),
                    .recompute = static_cast<Recompute>(pick({0, 1, 2})),
                    .reduce_dtype = static_cast<DType>(pick({0, 1}))};
  options.memory.shard_ranks = narrow(seed / 2 % 3);
  if (seed % 5 < 2) options.rules = update_rules({.name = "muon"});
  if (seed % 3 == 0) options.layout.tensor_parts = 2;
  if (seed % 5 < 2) options.layout.context_mode = ContextMode::ring;
  if (seed % 5 == 2) options.layout.head_groups = 4;
  if (seed < first_seed_with_other_heads) return options;
  if (seed < first_seed_with_experts) {
    const ModelTask task = seed % 3 == 0 ? ModelTask::masked : ModelTask::classify;
    options.config = parse_model_config(with_task(seed % 3 == 1 ? odd_gpt2 : odd_bert, task));
    return options;
  }

  options.config = parse_model_config(seed % 2 == 0 ? odd_gpt2_moe : odd_deepseek);
  options.balance_loss = pick({0, 1});
  Layout& layout = options.layout;
  layout.expert = std::gcd(layout.stage_ranks(), pick({1, 2, 3, 12}));
  layout.expert_tensor = std::gcd(layout.stage_ranks() / layout.expert, pick({1, 2, 12}));
  return options;
}

MemoryPlan plan_of(const EngineOptions& options, int64_t limit = int64_t{1} << 50) {
  return fit_memory(options, {}, 0, {.gpu = true}, limit);
}

}  // namespace

TEST_CASE("in any layout, each element of each named tensor has exactly one owner") {
  const EngineOptions options = random_options(GENERATE(range(0U, 24U), range(88U, 116U)));
  std::map<std::string, std::vector<int>> owners;
  for (const NamedTensor& tensor : named_tensors(options.config)) {
    owners[tensor.name].resize(tensor.size());
  }
  for (int rank = 0; rank < options.layout.ranks(); ++rank) {
    Device device({.dry = true});
    CountingNetwork network(rank);
    Engine engine(options, rank, device, network);
    for (const auto& [tensor, box, values, space] : engine.store().owned_segments(Field::master)) {
      std::vector<int>& counts = owners.at(tensor.name);
      for (int64_t index = 0; index < box.size(); ++index) {
        ++counts.at((box.row + index / box.cols) * tensor.cols() + box.col + index % box.cols);
      }
    }
  }
  for (const auto& [name, counts] : owners) {
    INFO(name);
    REQUIRE(std::count(counts.begin(), counts.end(), 1) == std::ssize(counts));
  }
}

TEST_CASE("in any layout, all ranks' collectives match, wherever each places its chunks") {
  const unsigned seed = GENERATE(range(0U, 60U), range(80U, 130U));
  EngineOptions options = random_options(seed);
  std::vector<Traffic> traffic;
  for (int rank = 0; rank < options.layout.ranks(); ++rank) {
    Device device({.dry = true});
    CountingNetwork network(rank);
    options.device_chunks = (rank + seed) % 4 * 3;
    dry_run(options, {.validates = true}, rank, device, network);
    CHECK(device.arena(Space::device).live_bytes() == 0);
    traffic.push_back(network.traffic());
  }
  INFO("seed " << seed);
  // A communicator that served two streams would make one of them queue behind the other.
  CHECK(std::ranges::all_of(traffic[0].distinct_calls, [&](const Call& call) {
    return call.role == traffic[0].roles[call.group];
  }));
  CHECK_NOTHROW(check_traffic(traffic));
}

TEST_CASE("no overlap deadlocks on 1,024 ranks") {
  EngineOptions options = options_for(
      odd_qwen3, {.pipeline = 4, .data = 64, .context = 2, .tensor = 2, .virtual_stages = 2});
  options.sequence_length = 32;
  options.micro_batches = 2;
  options.layout.tensor_parts = 2;
  options.layout.head_groups = 2;
  options.layout.context_mode = GENERATE(ContextMode::ulysses, ContextMode::ring);
  std::vector<Traffic> traffic;
  for (int rank = 0; rank < options.layout.ranks(); ++rank) {
    Device device({.dry = true});
    CountingNetwork network(rank);
    dry_run(options, {}, rank, device, network);
    traffic.push_back(network.traffic());
  }
  CHECK_NOTHROW(check_traffic(traffic));
}

TEST_CASE("in any layout, a plan counts NCCL's buffers for every group that a run connects") {
  const Job job{.options = random_options(GENERATE(range(0U, 20U), range(90U, 120U))),
                .machine = make_machine("h100", "ib-ndr", DType::bf16, 8)};
  Device device({.dry = true});
  CountingNetwork network(0);
  for (const auto& [group, links, role] : job.connections()) network.connect(group, links, role);
  const size_t counted = network.connections().size();
  const Engine engine(job.options, 0, device, network);
  CHECK(network.connections().size() == counted);
}

TEST_CASE("in any layout, a plan has the memory of each stage's heaviest rank") {
  const unsigned seed = GENERATE(range(0U, 12U), range(100U, 124U));
  const Job job{.options = random_options(seed),
                .duties = {.checkpoints = CheckpointOptions{}},
                .machine = make_machine("h100", "ib-ndr", DType::bf16, 8)};
  const Layout& layout = job.options.layout;
  const JobPlan plan = plan_job(job);
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const MemoryPlan own =
        fit_memory(job.options, job.duties, rank, {.gpu = true}, job.limit().bytes);
    const MemoryPlan& planned = plan.memory[Mesh(layout, rank).stage()];
    INFO("seed " << seed << ", rank " << rank);
    CHECK(own.device_bytes <= planned.device_bytes * 103 / 100);
    CHECK(own.host_bytes <= planned.host_bytes * 103 / 100);
  }
}

TEST_CASE("state follows the ZeRO formulas") {
  EngineOptions options = options_for(llama_1b, {.data = 4});
  const auto parameters = static_cast<double>(parameter_count(options.config));
  const double bytes_per_parameter[] = {18, 2 + 4 + 12 / 4.0, 2 + 16 / 4.0, 18 / 4.0};
  for (const int zero : {0, 1, 2, 3}) {
    options.memory = {.zero = zero};
    const auto on_device = static_cast<double>(plan_of(options).store.device.total());
    CHECK(on_device / parameters == Approx(bytes_per_parameter[zero]).epsilon(0.001));
  }
  options.memory.placement = Placement::host;
  const MemoryPlan offloaded = plan_of(options);
  CHECK(offloaded.store.device.total() == 0);
  CHECK(static_cast<double>(offloaded.host_bytes) / parameters == Approx(4.5).epsilon(0.001));
}

TEST_CASE("on one rank, ZeRO 3 on the device needs no more than ZeRO 0") {
  EngineOptions options = options_for(llama_1b, {});
  options.memory.zero = 0;
  const int64_t plain = plan_of(options).device_bytes;
  options.memory.zero = 3;
  CHECK(plan_of(options).device_bytes == plain);
}

TEST_CASE("automatic placement fills the limit to within a chunk") {
  EngineOptions options = options_for(llama_1b, {});
  // No parameter of a block is larger than this.
  options.memory = {.chunk_bytes = int64_t{128} << 20, .placement = Placement::automatic};
  const int64_t limit = GENERATE(12, 15, 18) * (int64_t{1} << 30);
  const MemoryPlan plan = plan_of(options, limit);
  CHECK(plan.device_bytes <= limit);
  CHECK(plan.device_bytes + 3 * plan.store.chunk_bytes > limit);
  CHECK(plan.store.host_chunks > 0);
}

TEST_CASE("each level of recomputation saves memory") {
  EngineOptions options = options_for(llama_1b, {});
  options.sequence_length = 8192;
  std::vector<int64_t> bytes;
  for (const Recompute recompute : {Recompute::none, Recompute::selective, Recompute::full}) {
    options.memory.recompute = recompute;
    bytes.push_back(plan_of(options).working_bytes());
  }
  CHECK(bytes[1] < bytes[0] * 8 / 10);
  CHECK(bytes[2] < bytes[0] * 3 / 10);
}

TEST_CASE("experts get room for twice their even load, or else all that the limit leaves") {
  EngineOptions options = options_for(mixtral, {.data = 8, .expert = 8});
  options.sequence_length = 4096;
  const MemoryPlan roomy = plan_of(options);
  CHECK(roomy.routing_room().value_or(0) == Approx(2));
  // In the worst case one expert gets all the tokens of eight ranks, and with even routing a
  // quarter of them. Each of four layers keeps a token's input, gate and up projections. Half a
  // layer's are still waiting for their weight gradient, and a sixteenth is added for gaps.
  const int64_t layer = (4096 + 2 * 14336) * size_of(DType::bf16) * (8 - 2) * 4096;
  CHECK(static_cast<double>(roomy.worst_routing_bytes - roomy.even_routing_bytes) ==
        Approx(static_cast<double>(5 * layer) * 17 / 16).epsilon(0.11));

  const int64_t limit = roomy.even_routing_bytes + (int64_t{1} << 30);
  const MemoryPlan tight = plan_of(options, limit);
  CHECK(tight.device_bytes == limit);
  Device device({.dry = true, .gpu = true});
  CountingNetwork network(0);
  dry_run(tight.applied_to(options), {}, 0, device, network);
  CHECK(device.arena(Space::device).peak_bytes() <= limit);

  CHECK(plan_of(options, roomy.even_routing_bytes).routing_room().value_or(0) == Approx(1));
  CHECK(plan_of(options, 1).routing_room().value_or(0) == Approx(0.5));
}

TEST_CASE("rows make one exchange each way, and none when the experts are local") {
  const auto exchanges = [](const Layout& layout) {
    Device device({.dry = true});
    CountingNetwork network(0);
    dry_run(options_for(mixtral, layout), {}, 0, device, network);
    const Traffic& traffic = network.traffic();
    return std::ranges::count_if(traffic.order, [&](int index) {
      return traffic.distinct_calls[index].operation == Operation::exchange;
    });
  };
  CHECK(exchanges({.data = 4}) == 0);
  // Three micro-batches through four layers, forward and backward.
  CHECK(exchanges({.data = 4, .expert = 2, .expert_tensor = 2}) == 3 * 4 * 2 * 2);
}

TEST_CASE("stages are balanced by cost, the head included") {
  // This head costs as much as 4.3 blocks, and attention is 0.17 of a block.
  const ModelConfig config = parse_model_config(llama_1b);
  using Counts = std::vector<double>;
  CHECK(blocks_per_virtual_stage(config, {.pipeline = 2}, 0) == Counts{10, 6});
  CHECK(blocks_per_virtual_stage(config, {.pipeline = 4}, 0) == Counts{5, 5.5, 5, 0.5});
  CHECK(blocks_per_virtual_stage(config, {.pipeline = 2, .virtual_stages = 2}, 0) ==
        Counts{5, 5, 5, 1});
  CHECK(blocks_per_virtual_stage(config, {.pipeline = 5}, 0) == Counts{4, 4, 4, 4, 0});

  // Each of the three dense blocks costs about 1.5 times what one with experts does.
  CHECK(blocks_per_virtual_stage(parse_model_config(odd_deepseek), {.pipeline = 3}, 0) ==
        Counts{2, 3, 4});
}

TEST_CASE("a stage ends inside a block where whole blocks would leave one much heavier") {
  // The head costs 1.1 blocks, and attention 0.27 of one. Whole blocks give one stage 11.
  const ModelConfig config = parse_model_config(R"({"model_type": "llama", "hidden_size": 8192,
      "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80,
      "intermediate_size": 28672, "vocab_size": 128256})");
  const std::vector<double> blocks =
      blocks_per_virtual_stage(config, {.pipeline = 8, .virtual_stages = 2}, 8192);
  std::vector<double> loads{0, 0, 0, 0, 0, 0, 0, 1.1};
  int half = 0;
  for (int virtual_stage = 0; virtual_stage < 16; ++virtual_stage) {
    for (int count = 0; count < 2 * blocks[virtual_stage]; ++count) {
      loads[virtual_stage % 8] += half++ % 2 == 0 ? 0.27 : 0.73;
    }
  }
  CHECK(half == 160);
  CHECK(std::ranges::max(loads) < 10.5);
  CHECK(loads[0] < 10.01);
}

TEST_CASE("an impossible layout is refused with the nearest that work") {
  const ModelConfig config = parse_model_config(llama_1b);
  CHECK(complete_layout(config, {.pipeline = 2, .tensor = 2}, 8).data == 2);
  CHECK_THROWS_WITH(complete_layout(config, {.tensor = 3}, 6),
                    ContainsSubstring("does not divide 32 heads") &&
                        ContainsSubstring("work:\n  --parallel.tensor=2\n"));
  CHECK_THROWS_WITH(complete_layout(config, {.pipeline = 2, .virtual_stages = 9}, 2),
                    ContainsSubstring("work:\n  --parallel.virtual-stages=8\n"));

  CHECK(with_context_mode(config, complete_layout(config, {.context = 3}, 3)).is_ring());
  CHECK_FALSE(with_context_mode(config, {.context = 4, .tensor = 8}).is_ring());
  CHECK_THROWS_WITH(
      complete_layout(config, {.context = 3, .context_mode = ContextMode::ulysses}, 6),
      ContainsSubstring("parallel.context-mode=ring") &&
          ContainsSubstring("work:\n  --parallel.context=2\n"));

  const ModelConfig experts = parse_model_config(mixtral);
  CHECK_THROWS_WITH(complete_layout(experts, {.expert = 3}, 6),
                    ContainsSubstring("does not divide 8 experts") &&
                        ContainsSubstring("work:\n  --parallel.expert=2\n"));
  CHECK_THROWS_WITH(complete_layout(experts, {.pipeline = 2, .expert = 4}, 4),
                    ContainsSubstring("the 2 ranks of a pipeline stage") &&
                        ContainsSubstring("\n  --parallel.expert=2\n"));
}

}  // namespace weft
