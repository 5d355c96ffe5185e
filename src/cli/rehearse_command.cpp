#include <algorithm>

#include "cli/commands.h"
#include "cli/planned_job.h"
#include "kernels/fp8.h"
#include "plan/rehearsal.h"

namespace weft {
namespace {

RehearsalOptions read_rehearsal_options(const Arguments& arguments, const Settings& settings,
                                        int ranks) {
  constexpr int64_t most_steps = 1000;
  RehearsalOptions options{
      .steps = arguments.count("steps"),
      .conditions = {arguments.has("free-links"),
                     arguments.text("routing") == "skewed" ? Routing::skewed : Routing::even,
                     settings.optimizer}};
  if (options.steps > most_steps) {
    refuse("--steps {}: a rehearsal takes {} at most", *options.steps, most_steps);
  }
  if (const std::optional<int64_t> rank = arguments.count("rank", 0)) {
    if (*rank >= ranks) refuse("--rank {}: the job's ranks are 0 to {}", *rank, ranks - 1);
    options.rank = narrow(*rank);
  }
  return options;
}

void run_rehearse(const Arguments& arguments) {
  const int ranks = rank_count(arguments, "ranks").value_or(1);
  const Settings settings = read_planned_settings(arguments, built_for_gpu());
  const RehearsalOptions options = read_rehearsal_options(arguments, settings, ranks);
  const OpenModel model(open_config(settings), settings.model);
  if (arguments.has("routing") && model.config.moe.experts == 0) {
    refuse("--routing is given, but the model has no experts. Leave it out");
  }

  Device device({.deterministic = settings.train.deterministic, .profile = settings.run.profile});
  if (settings.train.precision == DType::fp8 && !kernels::can_multiply_fp8(device)) {
    refuse_fp8_on(device.name(), "Use bf16");
  }
  const Machine machine = read_machine(arguments, settings, ranks, gpu_name_of(device));
  const Rehearsal rehearsal = rehearse(read_job(settings, model, machine, ranks), device, options);
  fmt::print(
      "{}", arguments.has("json") ? rehearsal_json(rehearsal) : escaped(rehearsal_text(rehearsal)));
}

}  // namespace

Command rehearse_command() {
  Command command{
      .name = "rehearse",
      .operands = {"DECK"},
      .summary = "Try a large job's speed and memory on one GPU.",
      .details =
          "Runs the real step of one rank on this machine, with random weights and tokens. Each "
          "collective becomes a stand-in that takes the SMs and the time that it would on the "
          "job's links. One rank of each kind of pipeline stage is run, and their times are played "
          "through the schedule. It needs no launcher, weights or data, and writes nothing.",
      .flags =
          {{"ranks", "N", "The job's ranks, one for each GPU.", {}, true},
           {"rank", "R", "Run only this rank, and take every stage to be like its own."},
           {"steps", "S", "The steps to time. (default: a few seconds' worth)"},
           {"free-links", "", "Let links take no time, to see what they cost."},
           {"routing", "KIND", "How tokens choose experts. (default: even)", {"even", "skewed"}},
           {"json", "", "Print one line of JSON."}},
      .takes_overrides = true,
      .run = run_rehearse};
  std::ranges::copy(machine_flags("this machine's"), std::back_inserter(command.flags));
  return command;
}

}  // namespace weft
