#include "train/output/summary.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "architecture/inventory.h"
#include "architecture/layout_check.h"
#include "architecture/partition.h"
#include "base/units.h"
#include "hub/config_text.h"
#include "kernels/attention.h"
#include "kernels/grouped_gemm.h"

namespace weft {
namespace {

std::string describe_model(const OpenModel& model) {
  const ModelConfig& config = model.config;
  std::string text =
      fmt::format("model   {}, {} parameters, {}, hidden size {}; {}", config.family,
                  format_count(parameter_count(config)),
                  format_count(std::ssize(config.layers), "layer"), config.hidden,
                  model.weights ? "weights from " + model.files.origin.string() : "random weights");
  if (const MoeConfig& moe = config.moe; moe.experts > 0) {
    text += fmt::format(
        "\n        top {} of {} in {}{}", moe.top_k, format_count(moe.experts, "expert"),
        format_count(std::ranges::count(config.layers, true, &LayerConfig::has_experts), "layer"),
        moe.shared_width > 0 ? ", beside shared ones" : "");
  }
  if (!config.frozen.empty()) {
    int64_t trained = 0;
    for (const TensorSpec& spec : tensor_specs(config))
      trained += spec.frozen ? 0 : spec.tensor.size();
    text += fmt::format("\n        {} of them are not frozen", format_count(trained));
  }
  if (const AdapterConfig& adapters = config.adapters; adapters.rank > 0) {
    text += fmt::format(": {} of rank {}, with alpha {}",
                        format_count(std::ssize(adapters.modules),
                                     model.files.adapter ? "stored adapter" : "new adapter"),
                        adapters.rank, adapters.alpha);
  } else if (model.files.adapter) {
    text += "\n        its adapter is merged into the weights, since lora.rank is 0";
  }
  if (config.task == ModelTask::classify) {
    text += fmt::format("\n        classifies into {} classes, by each sample's {} token",
                        config.classes.size(), config.bidirectional ? "first" : "last");
  }
  for (const std::string& note : config_notes(model.config_text)) text += "\n        " + note;
  if (!model.weights) return text;
  for (const std::string& note : model.weights->notes()) text += "\n        " + note;
  return text;
}

std::string describe_fp8(const Engine& engine) {
  if (!engine.options().fp8) return {};
  return fmt::format(
      "\n        attention{} and the head do not use fp8{}",
      engine.options().config.moe.experts > 0 ? ", the routers" : "",
      engine.device().options().gpu ? "" : "; a CPU rounds to fp8, but is no faster");
}

std::string describe_slow_paths(const Engine& engine) {
  if (!engine.device().options().gpu) return {};
  const EngineOptions& options = engine.options();
  const ModelConfig& config = options.config;
  std::string text;
  const std::string_view unfused = kernels::why_never_fused({.head_size = config.head_size,
                                                             .value_head_size = config.value_size(),
                                                             .soft_cap = config.attention_cap},
                                                            options.precision);
  if (!unfused.empty())
    text += fmt::format("\nslow    attention is not fused, because {}", unfused);
  if (config.moe.experts == 0) return text;
  const std::string experts = kernels::slow_grouped_path(
      engine.device(), options.fp8 ? DType::fp8 : options.precision, config.hidden);
  return experts.empty() ? text : text + "\nslow    " + experts;
}

std::string describe_layout(const Engine& engine) {
  const EngineOptions& options = engine.options();
  const Layout& layout = options.layout;
  std::string text = fmt::format("layout  {} ({}): {}", format_count(layout.ranks(), "rank"),
                                 engine.device().name(), describe_mesh(options));
  if (layout.total_virtual_stages() > 1) {
    text += fmt::format("; layers by virtual stage {}",
                        fmt::join(blocks_per_virtual_stage(options.config, layout,
                                                           options.sequence_length, options.fp8),
                                  " "));
  }
  return text + "\nbatch   " + describe_batch(options) + describe_fp8(engine) +
         describe_slow_paths(engine);
}

std::string describe_state(const StateBytes& state) {
  return fmt::format("weights {}, gradients {}, optimizer {}", format_bytes(state.weights),
                     format_bytes(state.gradients), format_bytes(state.optimizer));
}

std::string describe_routing(const MemoryPlan& plan) {
  if (plan.worst_routing_bytes == 0) return {};
  const std::optional<double> room = plan.routing_room();
  return fmt::format(
      "        even routing needs {}, and the worst {}{}\n", format_bytes(plan.even_routing_bytes),
      format_bytes(plan.worst_routing_bytes),
      room ? fmt::format("; beyond {:.1f} times their even load, experts recompute", *room) : "");
}

std::string describe_memory(const MemoryPlan& plan, const EngineOptions& options) {
  const ChunkStore::Summary& store = plan.store;
  return fmt::format(
      "chunks  {}, {} {}, {:.2f}% waste, {} on the host\n"
      "device  {}: {}, activations and scratch {}\n{}"
      "host    {}: {}, checkpoint buffer {}",
      describe_zero(options), format_count(store.chunks, "chunk"),
      store.chunk_bytes > 0 ? "packed to a size of " + format_bytes(store.chunk_bytes)
                            : "of one parameter",
      100 * store.waste, store.host_chunks, format_bytes(plan.device_bytes),
      describe_state(store.device), format_bytes(plan.working_bytes()), describe_routing(plan),
      format_bytes(plan.host_bytes), describe_state(store.host),
      format_bytes(plan.checkpoint_buffer_bytes));
}

}  // namespace

std::string describe_mesh(const EngineOptions& options) {
  const Layout& layout = options.layout;
  std::string text = fmt::format("data {} x tensor {} x context {} x pipeline {}", layout.data,
                                 layout.tensor, layout.context, layout.pipeline);
  if (with_context_mode(options.config, layout).is_ring()) text += "; ring attention";
  if (options.config.moe.experts == 0) return text;
  return text + fmt::format("; expert-data {} x expert {} x expert-tensor {}",
                            layout.stage_ranks() / layout.dispatch_ranks(), layout.expert,
                            layout.expert_tensor);
}

std::string describe_zero(const EngineOptions& options) {
  const MemoryOptions& memory = options.memory;
  const bool is_hybrid = memory.zero > 0 && memory.shard_ranks > 0 &&
                         memory.shard_ranks < options.layout.data * options.layout.context;
  return fmt::format("ZeRO {}{}", memory.zero,
                     is_hybrid ? fmt::format(" in groups of {}", memory.shard_ranks) : "");
}

std::string describe_batch(const EngineOptions& options) {
  const std::string share =
      options.packs
          ? fmt::format("packs of up to {}", format_count(options.pack_limits().tokens, "token"))
          : fmt::format("{} x {}", options.micro_batches, options.micro_batch);
  return fmt::format("{} of {}{} in {}; {} on each data rank",
                     format_count(options.samples_per_step(), "sample"),
                     options.packs ? "up to " : "", format_count(options.sequence_length, "token"),
                     name_of(options.fp8 ? DType::fp8 : options.precision), share);
}

void print_summary(World& world, const OpenModel& model, const Engine& engine,
                   const MemoryPlan& plan) {
  const std::string memory =
      world.broadcast(describe_memory(plan, engine.options()), heaviest_rank(world, plan));
  say(world, describe_model(model));
  std::istringstream lines(describe_layout(engine) + '\n' + memory);
  for (std::string line; std::getline(lines, line);) say(world, line);
}

void print_choice(const World& world, const Settings& settings) {
  const std::string chosen = chosen_overrides(settings);
  if (!chosen.empty()) say(world, "chose   " + chosen);
}

std::string describe_source(const SourceSummary& source) {
  return fmt::format("data    {}: {} tokens, {:.0f}% of the samples, {} epochs", source.name,
                     format_count(source.tokens), 100 * source.weight,
                     format_three_digits(source.epochs));
}

}  // namespace weft
