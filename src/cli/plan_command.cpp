#include <algorithm>
#include <array>

#include "checkpoint/folders.h"
#include "checkpoint/open_model.h"
#include "cli/commands.h"
#include "deck/deck.h"
#include "deck/deck_file.h"
#include "plan/plan_output.h"
#include "train/setup.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

// This bounds the time of a dry run, which takes each of a rank's micro-batches through each layer.
constexpr int64_t most_block_passes = int64_t{1} << 22;

constexpr int64_t most_ranks = int64_t{1} << 17;

struct Bandwidth {
  const char* flag;
  double Machine::*member;
  const char* meaning;
};

constexpr Bandwidth bandwidths[] = {
    {"memory-bandwidth", &Machine::memory_bandwidth, "Of a GPU's memory each second, as 3350GB."},
    {"node-bandwidth", &Machine::node_bandwidth, "From a rank to its node's others, each second."},
    {"network-bandwidth", &Machine::network_bandwidth,
     "From a rank to other nodes, each second; 400 Gb/s is 50GB."},
    {"pcie-bandwidth", &Machine::pcie_bandwidth, "From a GPU to its host, each second."},
    {"host-bandwidth", &Machine::host_bandwidth,
     "What a rank's AdamW on the host moves each second."}};

std::optional<int64_t> positive_size(const Arguments& arguments, const char* flag) {
  constexpr int64_t least = 1000;
  const std::optional<int64_t> bytes = arguments.bytes(flag);
  if (bytes && *bytes < least) {
    refuse("--{} is only {} bytes. Give a size with its unit, as 50GB", flag, *bytes);
  }
  return bytes;
}

/// The options that describe the hardware.
std::vector<Flag> machine_flags() {
  std::vector<Flag> flags{
      {"gpu", "NAME", "none plans a CPU run. (default: h100)", gpu_names()},
      {"network", "NAME", "Between nodes. (default: ib-ndr)", network_names()},
      {"ranks-per-node", "N", "(default: what is usual for the GPU)"},
      {"gpu-memory", "SIZE", "A GPU's memory, as the driver shows it."},
      {"host-memory", "SIZE", "A node's memory. (default: no limit)"},
      {"tflops", "RATE", "A GPU's dense rate in the deck's precision; bf16's for fp8."}};
  for (const Bandwidth& bandwidth : bandwidths) {
    flags.push_back({bandwidth.flag, "SIZE", bandwidth.meaning});
  }
  return flags;
}

/// Reads a flag that counts ranks, and refuses more than a plan can simulate.
std::optional<int> rank_count(const Arguments& arguments, const char* flag) {
  const std::optional<int64_t> count = arguments.count(flag);
  if (!count) return std::nullopt;
  if (*count > most_ranks) refuse("--{} {}: a plan takes {} at most", flag, *count, most_ranks);
  return narrow(*count);
}

std::string chosen_gpu(const Arguments& arguments) {
  return arguments.text("gpu").value_or(gpu_names()[0]);
}

/// Returns the machine of the chosen data sheets, with any figures that other flags override.
Machine read_machine(const Arguments& arguments, DType precision, int ranks) {
  Machine machine =
      make_machine(chosen_gpu(arguments), arguments.text("network").value_or(network_names()[0]),
                   precision, ranks, rank_count(arguments, "ranks-per-node"));
  if (!machine.gpu && arguments.has("gpu-memory")) {
    refuse(
        "--gpu none has no --gpu-memory. Give a node's memory with --host-memory, or a rank's with "
        "--memory.limit");
  }
  if (const auto bytes = positive_size(arguments, "gpu-memory")) machine.device_bytes = bytes;
  machine.host_bytes = positive_size(arguments, "host-memory");
  if (const auto tflops = arguments.number("tflops")) {
    if (*tflops < 1e-3 || *tflops > 1e6) refuse("--tflops {}: give 0.001 to 1000000", *tflops);
    machine.flops = 1e12 * *tflops;
  }
  for (const Bandwidth& bandwidth : bandwidths) {
    if (const auto bytes = positive_size(arguments, bandwidth.flag)) {
      machine.*bandwidth.member = static_cast<double>(*bytes);
    }
  }
  if (std::ranges::any_of(std::array{"gpu-memory", "tflops", "memory-bandwidth"},
                          [&](const char* flag) { return arguments.has(flag); })) {
    machine.device += ", with figures given";
  }
  if (arguments.has("network-bandwidth")) machine.network = "a network as given";
  return machine;
}

/// Reads the deck with the defaults of the build that would run the job, which may not be this one.
Settings read_settings(const Arguments& arguments, bool gpu) {
  const fs::path deck = arguments.operands[0];
  const std::vector<Assignment> lines = read_deck_file(deck);
  std::vector<Assignment> overrides = arguments.overrides;
  const auto set_default = [&](const std::string& key, const char* value) {
    if (std::ranges::count(lines, key, &Assignment::key) > 0) return;
    if (std::ranges::count(overrides, key, &Assignment::key) > 0) return;
    overrides.push_back({key, value, "the default"});
  };
  set_default("train.precision", gpu ? "bf16" : "fp32");
  set_default("train.deterministic", gpu ? "false" : "true");
  Settings settings = read_deck(deck, overrides);
  require_key(settings, "train.global-batch");
  return settings;
}

/// Opens only the config, so that a job can be planned before its weights are downloaded.
ModelFiles open_config(const Settings& settings) {
  require_model(settings);
  const fs::path& path = starting_model(settings);
  std::error_code ignored;
  const bool is_hub_folder = fs::is_directory(path, ignored) && !locate_checkpoint(path);
  ModelFiles files = open_model(is_hub_folder ? path / "config.json" : path, "");
  files.weights.reset();
  return files;
}

/// A plan must work without data, so train.epochs is converted to steps only if the data exists and
/// is already tokenised.
std::optional<int64_t> planned_steps(const Settings& settings) {
  if (!settings.train.epochs || settings.data.train.empty()) return settings.train.steps;
  try {
    return TrainingStream(settings.data, {settings.train.global_batch}, Fingerprints::skipped)
        .end_after(*settings.train.epochs);
  } catch (const Error&) {
    return std::nullopt;
  }
}

Job make_job(const Settings& settings, const ModelConfig& config, Machine machine) {
  return {.options = engine_options(settings, config),
          .duties = duties_of(settings),
          .deterministic = settings.train.deterministic,
          .steps = planned_steps(settings),
          .machine = std::move(machine)};
}

void refuse_endless(int64_t micro_batches, const ModelConfig& config) {
  if (micro_batches <= most_block_passes / std::ssize(config.layers)) return;
  refuse(
      "{} micro-batches through {} layers are too many to plan. Lower train.global-batch, or raise "
      "--ranks or train.micro-batch",
      micro_batches, config.layers.size());
}

SearchResult search(const Arguments& arguments, Settings settings, const OpenModel& model,
                    Machine machine, int ranks) {
  SearchSpace space{ranks, settings.train.global_batch};
  for (const Assignment& assignment : arguments.overrides) {
    if (is_searched(assignment.key)) space.fixed_keys.insert(assignment.key);
  }
  // The deck's own layout need not work on these ranks, so the rest is completed without it.
  const Layout layout = std::exchange(settings.layout, {});
  const int64_t micro_batch = std::exchange(settings.train.micro_batch, 1);
  refuse_endless(space.global_batch / ranks, model.config);
  Job job = make_job(complete_settings(settings, model, 1), model.config, std::move(machine));
  job.options.layout = layout;
  job.options.micro_batch = micro_batch;
  return search_layouts(job, space);
}

void run_plan(const Arguments& arguments) {
  const int ranks = rank_count(arguments, "ranks").value_or(1);
  const Settings settings = read_settings(arguments, chosen_gpu(arguments) != no_gpu);
  const Machine machine = read_machine(arguments, settings.train.precision, ranks);
  const OpenModel model(open_config(settings), settings.model);
  const bool as_json = arguments.has("json");

  if (arguments.has("search")) {
    SearchResult result = search(arguments, settings, model, machine, ranks);
    if (arguments.has("check")) check_collectives(result.best);
    fmt::print("{}", as_json ? search_json(result) : escaped(search_text(result)));
    return;
  }
  const Job job = make_job(complete_settings(settings, model, ranks), model.config, machine);
  refuse_endless(job.options.micro_batches, model.config);
  JobPlan plan = plan_job(job);
  if (arguments.has("check")) check_collectives(plan);
  fmt::print("{}", as_json ? plan_json(plan) : escaped(plan_text(plan)));
}

}  // namespace

Command plan_command() {
  Command command{
      .name = "plan",
      .operands = {"DECK"},
      .summary = "Tell a run's memory, traffic and speed before it is queued.",
      .details =
          "Needs no launcher, GPU, weights or data, and any build plans for any GPU. Memory and "
          "traffic are counted by a dry run of the real step. Speed is an estimate. A layout that "
          "does not fit is reported, with exit status 0.\n"
          "--gpu and --network choose data sheets, and the options after them replace single "
          "figures.",
      .flags = {{"ranks", "N", "The job's ranks, one for each GPU.", {}, true},
                {"search", "",
                 "Rank the layouts that fit, and print the overrides for the best. Keys on the "
                 "command line stay as given."},
                {"json", "", "Print one line of JSON."},
                {"check", "", "Dry-run every rank, and prove that their collectives match."}},
      .takes_overrides = true,
      .run = run_plan};
  std::ranges::copy(machine_flags(), std::back_inserter(command.flags));
  return command;
}

}  // namespace weft
