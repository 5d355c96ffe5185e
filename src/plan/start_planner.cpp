#include "plan/start_planner.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "architecture/layout_check.h"
#include "io/file.h"
#include "kernels/node.h"
#include "plan/advice.h"
#include "plan/automatic.h"
#include "plan/call_forecast.h"
#include "plan/machine_file.h"
#include "train/setup.h"

namespace weft {
namespace {

/// These decide which groups are connected, so they cannot change once that is done.
bool shapes_groups(const std::string& key) {
  return (key.starts_with("parallel.") && key != "parallel.virtual-stages") ||
         key == shard_ranks_key;
}

Machine machine_of(const Launched& launched, const Settings& settings) {
  std::optional<MachineFile> file;
  if (!settings.automatic.machine.empty()) file.emplace(settings.automatic.machine);
  const std::string own = gpu_name_of(launched.device);
  if (file && (file->gpu() == no_gpu) != (own == no_gpu)) {
    refuse("parallel.machine: {} was measured {} a GPU, and this job runs {} one. Calibrate again",
           settings.automatic.machine.string(), own == no_gpu ? "with" : "without",
           own == no_gpu ? "without" : "with");
  }
  Machine machine =
      make_machine(file ? file->gpu() : own, network_names()[0], settings.train.precision,
                   launched.world.size(), launched.world.node_size());
  if (file) file->apply_to(machine);
  return machine;
}

Job job_of(const Launched& launched, const Settings& settings, const EngineOptions& options) {
  return {.options = options,
          .duties = duties_of(settings),
          .deterministic = settings.train.deterministic,
          .machine = machine_of(launched, settings)};
}

/// What a choice was made for. A record applies only where this is the same.
std::string situation_of(const Launched& job, const Settings& settings) {
  std::string text = fmt::format("{} x {}", job.world.size(),
                                 job.device.options().gpu ? job.device.name() : "CPU");
  for (const char* key : layout_keys) {
    if (settings.automatic.open_keys.contains(key)) {
      text += fmt::format(", {} open", key);
    } else if (shapes_groups(key)) {
      for (const std::string& value : find_key(key).write(settings)) {
        text += fmt::format(", {}={}", key, value);
      }
    }
  }
  return text;
}

/// Returns the earlier choice, if it was made for this situation and is still a valid one.
std::optional<Choice> recorded_choice(const std::string& record, const std::string& situation,
                                      Settings settings, const Job& job) {
  const nlohmann::json json = nlohmann::json::parse(record, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || json.value("for", "") != situation) return std::nullopt;
  try {
    for (const std::string& key : std::exchange(settings.automatic.open_keys, {})) {
      if (json.contains(key)) find_key(key).read(settings, json[key].get<std::string>(), {});
    }
    const MemoryOptions& memory = settings.memory;
    const Choice choice{
        complete_layout(job.options.config, settings.layout, job.options.layout.ranks()),
        settings.train.micro_batch,
        memory.zero,
        memory.recompute,
        memory.placement,
        memory.shard_ranks};
    Job again = job;
    apply(choice, job.global_batch(), again.options);
    if (fitting_memory(again)) return choice;
  } catch (const Error& error) {
    if (error.code() != ExitCode::bad_input) throw;
  }
  return std::nullopt;
}

/// Collective. Chooses within the memory that is free now.
void choose_now(const Launched& launched, Settings& settings, EngineOptions& options,
                const std::function<Choice(Job)>& choose_for) {
  World& world = launched.world;
  const DeviceLimit limit = device_limit(world, launched.device, options.memory);
  std::array host_bytes{available_host_bytes()};
  world.min(host_bytes);
  Choice choice;
  world.agree([&] {
    if (world.rank() != 0) return;
    Job job = job_of(launched, settings, options);
    job.options.micro_batch = settings.train.micro_batch;  // Another layout may not limit it.
    job.free_limit = limit;
    // Free memory changes from moment to moment on a host, so a choice leaves some of it.
    job.machine.host_bytes = host_bytes[0] / 10 * 9;
    choice = choose_for(std::move(job));
  });
  const std::string bytes = world.broadcast(std::string(bytes_of(&choice)));
  std::memcpy(static_cast<void*>(&choice), bytes.data(), sizeof choice);
  apply(choice, options.samples_per_step(), options);
  settings.layout = options.layout;
  settings.memory = options.memory;
  settings.train.micro_batch = choice.micro_batch;
}

}  // namespace

std::string StartPlanner::choose(const Launched& job, Settings& settings, EngineOptions& options,
                                 const std::string& earlier) {
  std::set<std::string> open = settings.automatic.open_keys;
  if (open.empty()) return {};
  const std::string situation = situation_of(job, settings);
  const Settings given = settings;
  const auto choose_for = [&](const Job& planned) {
    const std::optional<Choice> kept = recorded_choice(earlier, situation, given, planned);
    const bool can_keep =
        kept && (planned.nccl_is_to_come || same_groups(*kept, choice_of(options)));
    return can_keep ? *kept : choose_open_keys(planned, open);
  };
  for (const Space space : {Space::device, Space::host}) job.device.arena(space).reserve(0);

  // NCCL's buffers are only estimated until the groups are connected, so the keys that do not
  // change the groups are chosen once more afterwards.
  const bool is_connected = !job.network.connections().empty();
  if (std::ranges::any_of(open, shapes_groups) && !is_connected) {
    choose_now(job, settings, options, [&](Job planned) {
      planned.nccl_is_to_come = true;
      return choose_for(planned);
    });
    if (!job.device.options().gpu) open.clear();
  }
  std::erase_if(open, shapes_groups);
  if (!open.empty()) {
    connect_groups(job.world, job.network, options);
    choose_now(job, settings, options, choose_for);
  }

  nlohmann::json record{{"for", situation}};
  for (const auto& [key, value] : keys_of(choice_of(options), options.config)) {
    record[key->name] = value;
  }
  return record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void StartPlanner::watch_calls(const Launched& job, const Settings& settings) {
  if (job.world.size() == 1 || !job.device.options().gpu) return;
  forecast_calls(machine_of(job, settings), job.world.rank(), job.device, job.network);
}

Forecast StartPlanner::forecast(const Launched& job, const Settings& settings,
                                const EngineOptions& options) {
  const Job planned = job_of(job, settings, options);
  // Every stage is taken to offload as this one does.
  const std::vector<int64_t> device_chunks(options.layout.pipeline,
                                           options.memory.placement == Placement::device
                                               ? std::numeric_limits<int64_t>::max()
                                               : options.device_chunks);
  Forecast forecast{estimate_speed(planned, device_chunks).tokens_per_s};
  if (planned.machine.gpu) forecast.advice = advice_on_mesh(planned);
  return forecast;
}

}  // namespace weft
