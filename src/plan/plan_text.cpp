#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "architecture/inventory.h"
#include "architecture/partition.h"
#include "base/units.h"
#include "engine/saved_state.h"
#include "plan/advice.h"
#include "plan/plan_output.h"
#include "train/output/summary.h"

namespace weft {
namespace {

using Row = std::vector<std::string>;

/// The first column is flush left, the others flush right.
std::string table(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t at = 0; at < row.size(); ++at) widths[at] = std::max(widths[at], row[at].size());
  }
  std::string text;
  for (const Row& row : rows) {
    text += fmt::format("  {:<{}}", row[0], widths[0]);
    for (size_t at = 1; at < row.size(); ++at) text += fmt::format("  {:>{}}", row[at], widths[at]);
    text += '\n';
  }
  return text;
}

std::string size(int64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); }
std::string size(double bytes) { return size(static_cast<int64_t>(bytes)); }
std::string percent(double fraction) { return fmt::format("{:.1f}%", 100 * fraction); }
std::string rate(double bytes) { return format_three_digits(bytes / 1e9) + " GB/s"; }

std::string describe_routing(const JobPlan& plan) {
  const auto most = [&](int64_t MemoryPlan::*member) {
    return format_bytes(std::ranges::max(plan.memory, {}, member).*member);
  };
  if (std::ranges::count(plan.memory, 0, &MemoryPlan::worst_routing_bytes) > 0) return {};
  std::string text =
      fmt::format("  Even routing needs {}, and the worst {}.\n",
                  most(&MemoryPlan::even_routing_bytes), most(&MemoryPlan::worst_routing_bytes));
  double room = INFINITY;
  for (const MemoryPlan& stage : plan.memory) {
    room = std::min(room, stage.routing_room().value_or(room));
  }
  if (std::isinf(room) || !plan.fits_device()) return text;
  return text +
         fmt::format(
             "  Any routing runs. If a rank's experts get over {:.1f} times their even load, "
             "they recompute the rest.\n",
             room);
}

std::vector<std::string> keys_that_save_host_memory(const JobPlan& plan) {
  const Job& job = plan.job;
  const MemoryOptions& memory = job.options.memory;
  const Layout& layout = job.options.layout;
  const bool offloads = std::ranges::any_of(
      plan.memory, [](const MemoryPlan& stage) { return stage.store.host_chunks > 0; });
  std::vector<std::string> keys;
  if (job.duties.checkpoints && job.duties.checkpoints->async) {
    keys.emplace_back("checkpoint.async=false");
  }
  if (job.machine.gpu && memory.placement == Placement::host) {
    keys.emplace_back("memory.placement=auto");
  } else if (offloads || !job.machine.gpu) {
    // On a CPU, activations are in host memory. On a GPU, they cause more state to be offloaded.
    if (job.options.micro_batch > 1) keys.emplace_back("a smaller train.micro-batch");
    if (memory.recompute != Recompute::full) keys.emplace_back("memory.recompute=full");
    if (job.machine.gpu) {
      keys.emplace_back(job.limit().is_set ? "a higher memory.limit" : "a GPU with more memory");
    }
  }
  if (memory.zero == 0 && layout.data * layout.context > 1) keys.emplace_back("memory.zero=1");
  keys.emplace_back("more --ranks on more nodes; nodes with more memory");
  return keys;
}

std::string describe_fit(const JobPlan& plan) {
  const Job& job = plan.job;
  const DeviceLimit limit = job.limit();
  std::string text;
  if (const int64_t bytes = job.nccl_bytes(); bytes > 0) {
    text = fmt::format("  NCCL's buffers take about {} more.\n", format_bytes(bytes));
  }
  if (limit.is_set || job.machine.device_bytes) {
    text += fmt::format("  It {}: a rank needs {}, and {} {}.\n",
                        plan.fits_device() ? "fits the device" : "DOES NOT FIT the device",
                        format_bytes(plan.device_bytes),
                        limit.is_set ? "memory.limit is"
                                     : "the GPU, less NCCL's buffers and a reserve for CUDA, has",
                        format_bytes(limit.bytes));
  }
  if (!plan.fits_device()) {
    text += fmt::format("  --search finds what fits. These would help: {}.\n",
                        fmt::join(keys_that_save_device_memory(job.options, limit), "; "));
  }
  const std::optional<int64_t> host_bytes = job.machine.host_bytes;
  if (!host_bytes) {
    return text + fmt::format("  A node needs {} of host memory.\n", format_bytes(plan.node_bytes));
  }
  text += fmt::format("  It {} the host: a node needs {}, and has {}.\n",
                      plan.fits_host() ? "fits" : "DOES NOT FIT", format_bytes(plan.node_bytes),
                      format_bytes(*host_bytes));
  if (plan.fits_host()) return text;
  return text + fmt::format("  These would help: {}.\n",
                            fmt::join(keys_that_save_host_memory(plan), "; "));
}

std::string describe_memory(const JobPlan& plan) {
  std::vector<Row> rows{{"stage", "DEVICE", "weights", "gradients", "optimizer", "activations",
                         "HOST", "offloaded", "checkpoint"}};
  for (const MemoryPlan& stage : plan.memory) {
    const StateBytes& state = stage.store.device;
    rows.push_back({std::to_string(rows.size() - 1), size(stage.device_bytes), size(state.weights),
                    size(state.gradients), size(state.optimizer), size(stage.working_bytes()),
                    size(stage.host_bytes), size(stage.store.host.total()),
                    size(stage.checkpoint_buffer_bytes)});
  }
  return "\nMemory of a rank (counted; activations include gathered chunks and scratch)\n" +
         table(rows) + describe_routing(plan) + describe_fit(plan);
}

std::string describe_traffic(const JobPlan& plan) {
  std::vector<Row> rows{{"for", "within a node", "between nodes"}};
  const auto add = [&](std::string_view name, const auto& bytes_of) {
    LinkBytes most;
    for (const StepTraffic& stage : plan.traffic) {
      most = {std::max(most.node, bytes_of(stage).node),
              std::max(most.network, bytes_of(stage).network)};
    }
    if (most.node + most.network == 0) return;
    rows.push_back({std::string(name), size(most.node), size(most.network)});
  };
  for (const Purpose purpose : all_purposes) {
    add(name_of(purpose), [&](const StepTraffic& stage) { return stage.by_purpose[purpose]; });
  }
  add("all", [](const StepTraffic& stage) { return stage.total(); });

  std::string text = rows.size() > 1 ? table(rows) : "";
  const StepTraffic busiest = std::ranges::max(plan.traffic, {}, &StepTraffic::to_host);
  if (busiest.to_host > 0) {
    text += fmt::format("  Offload moves {} to the host and {} back.\n", size(busiest.to_host),
                        size(busiest.from_host));
  }
  if (const auto calls = plan.matched_calls) {
    text += fmt::format("  All ranks' collectives match: {} on {}.\n", format_count(*calls, "call"),
                        format_count(plan.job.options.layout.ranks(), "rank"));
  }
  if (text.empty()) return {};
  return "\nThe most that a rank sends in a step (counted, for rings and even routing)\n" + text;
}

std::string describe_speed(const JobPlan& plan) {
  const Speed& speed = plan.speed;
  const Machine& machine = plan.job.machine;
  std::string text = fmt::format(
      "\nSpeed (all ESTIMATES)\n  {} a step, {} tokens/s, {} TFLOP/s on each rank, MFU {}\n",
      format_duration(speed.step_seconds), format_count(speed.tokens_per_s),
      format_three_digits(speed.tflops), percent(speed.mfu));
  if (const auto& rows = plan.rows_speed) {
    text += fmt::format(
        "  That is with full-length rows. At their mean of {}: {} a step, {} tokens/s{}\n",
        format_count(std::llround(plan.job.mean_length.value_or(0)), "token"),
        format_duration(rows->step_seconds), format_count(rows->tokens_per_s),
        rows->bubble > 0 ? ", pipeline bubble " + percent(rows->bubble) : "");
  } else if (plan.job.has_rows) {
    text +=
        "  That is with full-length rows. Run weft show-data first, to plan their real lengths.\n";
  }
  if (const auto seconds = plan.run_seconds()) {
    text += fmt::format("  {} for {}, without validation and saves\n", format_duration(*seconds),
                        format_count(plan.job.steps.value_or(0), "step"));
  }
  const auto fraction = [&](KernelKind kind) {
    return percent(plan.kernels[static_cast<int>(kind)] / speed.step_seconds);
  };
  text += fmt::format(
      "  matrix products {}, attention {}, other kernels {}, waiting {}, pipeline bubble {}\n"
      "  from {:g} TFLOP/s, memory {}, node {}, network {}, PCIe {}\n",
      fraction(KernelKind::matrices), fraction(KernelKind::attention), fraction(KernelKind::other),
      percent(plan.waiting_seconds() / speed.step_seconds), percent(speed.bubble),
      machine.flops / 1e12, rate(machine.memory_bandwidth), rate(machine.node_bandwidth),
      rate(machine.network_bandwidth), rate(machine.pcie_bandwidth));
  if (const auto bandwidth = machine.disk_bandwidth) {
    text += fmt::format("  A checkpoint takes {} to write, at the calibrated {}.\n",
                        format_duration(static_cast<double>(plan.checkpoint_bytes) / *bandwidth),
                        rate(*bandwidth));
  }
  if (plan.job.loops_over_experts()) {
    text +=
        "  Expect a SLOWER run: the grouped GEMM needs 16 bits and a hidden size that is a "
        "multiple "
        "of 8, so this\n  one loops over its experts and waits for the GPU, which the estimate "
        "leaves out.\n";
  }
  return text + (machine.gpu ? "  Kernel rates are scaled from one H100. No time between GPUs has "
                               "been checked by measurement.\n"
                             : "  On a CPU these are only guesses.\n");
}

std::string describe_advice(const JobPlan& plan) {
  std::string text;
  for (const std::string& remark : advice_on(plan)) text += fmt::format("  {}\n", remark);
  return text.empty() ? text
                      : "\nThis layout could be faster. --search looks for a better one.\n" + text;
}

std::string describe_ranking(const SearchResult& search) {
  const ModelConfig& config = search.best.job.options.config;
  std::vector<Row> rows{{"data"}};
  for (const RankedChoice& entry : search.ranking) {
    Row row{std::to_string(entry.choice.layout.data)};
    for (const auto& [key, value] : keys_of(entry.choice, config)) {
      if (key->name == shard_ranks_key) continue;
      if (rows.size() == 1) rows[0].push_back(key->leaf());
      row.push_back(value);
    }
    row.push_back(entry.choice.shard_ranks > 0 ? std::to_string(entry.choice.shard_ranks) : "all");
    row.insert(row.end(), {size(entry.device_bytes), percent(entry.speed.bubble),
                           format_count(entry.speed.tokens_per_s)});
    rows.push_back(std::move(row));
  }
  rows[0].insert(rows[0].end(), {"shard-ranks", "device", "bubble", "tokens/s"});
  return fmt::format(
      "\nThe best meshes that fit, by ESTIMATED speed ({} screened, {} dry-run{})\n{}",
      format_count(search.considered, "layout"), search.dry_runs,
      search.gave_up ? ", which is the limit; fix some keys to look further" : "", table(rows));
}

/// Names the recomputation and the placement where they are not the defaults.
std::string describe_savings(const EngineOptions& options) {
  std::string text;
  for (const auto& [key, value] : keys_of(choice_of(options), options.config)) {
    if (key->name != "memory.recompute" && key->name != "memory.placement") continue;
    if (value != key->write(Settings{}).front()) text += fmt::format(", {} {}", key->leaf(), value);
  }
  return text;
}

}  // namespace

std::string describe_job(const Job& job) {
  const Machine& machine = job.machine;
  const EngineOptions& options = job.options;
  const Layout& layout = options.layout;
  const int nodes = job.nodes();
  std::string text = fmt::format(
      "model    {}, {} parameters, {}; a checkpoint takes {}\n"
      "machine  {} ({}) on {}{}\n"
      "layout   {}; {}{}\n",
      options.config.family, format_count(parameter_count(options.config)),
      format_count(std::ssize(options.config.layers), "layer"),
      format_bytes(checkpoint_bytes(options)), format_count(layout.ranks(), "rank"), machine.device,
      format_count(nodes, "node"), nodes > 1 ? "; " + machine.network : "", describe_mesh(options),
      describe_zero(options), describe_savings(options));
  if (layout.total_virtual_stages() > 1) {
    text += fmt::format("         layers by virtual stage {}\n",
                        fmt::join(blocks_per_virtual_stage(options.config, layout,
                                                           options.sequence_length, options.fp8),
                                  " "));
  }
  return text + fmt::format("batch    {}\n", describe_batch(options));
}

std::string plan_text(const JobPlan& plan) {
  return describe_job(plan.job) + describe_memory(plan) + describe_traffic(plan) +
         describe_speed(plan) + describe_advice(plan);
}

std::string search_text(const SearchResult& search) {
  return fmt::format(
      "{}{}\nOverrides for the best:\n{}\n", plan_text(search.best), describe_ranking(search),
      fmt::join(overrides_of(search.ranking[0].choice, search.best.job.options.config), " "));
}

}  // namespace weft
