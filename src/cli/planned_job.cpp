#include "cli/planned_job.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/folders.h"
#include "checkpoint/open_model.h"
#include "data/prepare.h"
#include "deck/deck.h"
#include "deck/deck_file.h"
#include "hub/weight_files.h"
#include "plan/automatic.h"
#include "plan/machine_file.h"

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

/// A plan must work without data, so it opens the sources only if they exist and are already
/// tokenised. Otherwise train.epochs gives no steps, and all samples count as full.
void count_data(const Settings& settings, Job& job) {
  const TrainOptions& train = settings.train;
  job.steps = train.steps;
  if ((train.epochs || job.has_rows) && !settings.data.train.empty()) {
    try {
      TrainingStream stream(settings.data, {train.global_batch}, Fingerprints::skipped);
      if (job.has_rows) job.mean_length = stream.mean_length();
      if (train.epochs) job.steps = stream.end_after(*train.epochs);
    } catch (const Error&) {
      if (train.epochs) job.steps.reset();
    }
  }
  if (!train.tokens) return;
  const int64_t full_length = job.options.sample_sequences * settings.data.sequence_length;
  const int64_t length = job.mean_length ? std::llround(*job.mean_length) : full_length;
  job.steps =
      settings.data.batch_ramp.step_after(0, divide_up(*train.tokens, length), train.global_batch);
}

/// --gpu asks for another machine than the deck's file describes.
std::optional<MachineFile> machine_file(const Arguments& arguments, const Settings& settings) {
  if (arguments.has("machine") && arguments.has("gpu")) {
    refuse("--machine and --gpu both name the GPU. Keep one");
  }
  const fs::path file = arguments.path("machine").value_or(settings.automatic.machine);
  if (file.empty() || arguments.has("gpu")) return std::nullopt;
  return MachineFile(file);
}

std::optional<std::string> planned_gpu(const Arguments& arguments, const Settings& settings) {
  const std::optional<MachineFile> file = machine_file(arguments, settings);
  return file ? file->gpu() : arguments.text("gpu");
}

}  // namespace

std::vector<Flag> machine_flags(const std::string& usual_gpu) {
  std::vector<Flag> flags{
      {"machine", "FILE", "What weft calibrate measured. (default: parallel.machine)"},
      {"gpu", "NAME", fmt::format("none is a CPU. (default: {})", usual_gpu), gpu_names()},
      {"network", "NAME", "Between nodes. (default: ib-ndr)", network_names()},
      {"ranks-per-node", "N", "(default: what is usual for the GPU)"},
      {"gpu-memory", "SIZE", "A GPU's memory, as the driver shows it."},
      {"host-memory", "SIZE", "A node's memory. (default: no limit)"},
      {"multiprocessors", "N", "A GPU's SMs."},
      {"tflops", "RATE", "A GPU's dense rate in the deck's precision; bf16's for fp8."}};
  for (const Bandwidth& bandwidth : bandwidths) {
    flags.push_back({bandwidth.flag, "SIZE", bandwidth.meaning});
  }
  return flags;
}

std::optional<int> rank_count(const Arguments& arguments, const char* flag) {
  const std::optional<int64_t> count = arguments.count(flag);
  if (!count) return std::nullopt;
  if (*count > most_ranks) refuse("--{} {}: a plan takes {} at most", flag, *count, most_ranks);
  return narrow(*count);
}

Machine read_machine(const Arguments& arguments, const Settings& settings, int ranks,
                     const std::string& usual_gpu) {
  const std::optional<MachineFile> file = machine_file(arguments, settings);
  std::optional<int> ranks_per_node = rank_count(arguments, "ranks-per-node");
  if (file && !ranks_per_node) ranks_per_node = file->ranks_per_node();
  Machine machine = make_machine(planned_gpu(arguments, settings).value_or(usual_gpu),
                                 arguments.text("network").value_or(network_names()[0]),
                                 settings.train.precision, ranks, ranks_per_node);
  if (file) {
    const Machine sheet = machine;
    file->apply_to(machine);
    if (arguments.has("network")) {
      machine.network = sheet.network;
      machine.network_bandwidth = sheet.network_bandwidth;
      machine.network_link = sheet.network_link;
    }
  }
  if (!machine.gpu && arguments.has("gpu-memory")) {
    refuse(
        "--gpu none has no --gpu-memory. Give a node's memory with --host-memory, or a rank's with "
        "--memory.limit");
  }
  if (const auto bytes = positive_size(arguments, "gpu-memory")) machine.device_bytes = bytes;
  if (const auto bytes = positive_size(arguments, "host-memory")) machine.host_bytes = bytes;
  if (const auto tflops = arguments.number("tflops")) {
    if (*tflops < 1e-3 || *tflops > 1e6) refuse("--tflops {}: give 0.001 to 1000000", *tflops);
    machine.flops = 1e12 * *tflops;
    machine.compute_share = 1;
  }
  if (const auto count = arguments.count("multiprocessors")) {
    if (*count > 4096) refuse("--multiprocessors {}: give 1 to 4096", *count);
    machine.multiprocessors = narrow(*count);
  }
  for (const Bandwidth& bandwidth : bandwidths) {
    if (const auto bytes = positive_size(arguments, bandwidth.flag)) {
      machine.*bandwidth.member = static_cast<double>(*bytes);
    }
  }
  if (std::ranges::any_of(std::array{"gpu-memory", "multiprocessors", "tflops", "memory-bandwidth"},
                          [&](const char* flag) { return arguments.has(flag); })) {
    machine.device += ", with figures given";
  }
  if (arguments.has("network-bandwidth")) machine.network = "a network as given";
  return machine;
}

Settings read_planned_settings(const Arguments& arguments, bool usually_gpu) {
  const fs::path deck = arguments.operands[0];
  const auto name = planned_gpu(arguments, read_deck(deck, arguments.overrides));
  const bool gpu = name ? *name != no_gpu : usually_gpu;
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

ModelFiles open_config(const Settings& settings) {
  require_model(settings);
  const fs::path& path = starting_model(settings);
  std::error_code ignored;
  const bool is_hub_folder =
      fs::is_directory(path, ignored) && !locate_checkpoint(path) && !hub::adapter_file_in(path);
  ModelFiles files = open_model(is_hub_folder ? path / "config.json" : path, "");
  files.weights.reset();
  return files;
}

Job make_job(const Settings& settings, const ModelConfig& config, Machine machine) {
  Job job{.options = engine_options(settings, config),
          .duties = duties_of(settings),
          .deterministic = settings.train.deterministic,
          .machine = std::move(machine)};
  const Packing packing = foresee_packing(settings.data, /*for_training=*/true);
  adopt_packing(job.options, packing.training, packing.validation);
  job.has_rows = packing.training || settings.data.pairs || config.task == ModelTask::classify;
  count_data(settings, job);
  return job;
}

void refuse_endless(int64_t micro_batches, const ModelConfig& config) {
  if (micro_batches <= most_block_passes / std::ssize(config.layers)) return;
  refuse(
      "{} micro-batches through {} layers are too many to plan. Lower train.global-batch, or raise "
      "--ranks or train.micro-batch",
      micro_batches, config.layers.size());
}

Job read_job(const Settings& settings, const OpenModel& model, const Machine& machine, int ranks) {
  Job job = make_job(complete_settings(settings, model, ranks), model.config, machine);
  refuse_endless(job.options.micro_batches, model.config);
  job.options.micro_batch = settings.train.micro_batch;  // Another layout may not limit it.
  apply(choose_open_keys(job, settings.automatic.open_keys), job.global_batch(), job.options);
  return job;
}

}  // namespace weft
