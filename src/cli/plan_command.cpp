#include <algorithm>

#include "cli/commands.h"
#include "cli/planned_job.h"
#include "plan/plan_output.h"

namespace weft {
namespace {

SearchResult search(const Arguments& arguments, Settings settings, const OpenModel& model,
                    Machine machine, int ranks) {
  SearchSpace space{ranks, settings.train.global_batch};
  for (const Assignment& assignment : arguments.overrides) {
    if (is_searched(assignment.key) && !settings.automatic.open_keys.contains(assignment.key)) {
      space.fixed_keys.insert(assignment.key);
    }
  }
  // No override could take the deck's hybrid sharding away again.
  if (settings.memory.shard_ranks > 0) space.fixed_keys.insert(shard_ranks_key);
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
  const Settings settings = read_planned_settings(arguments, /*usually_gpu=*/true);
  const Machine machine = read_machine(arguments, settings, ranks, gpu_names()[0]);
  const OpenModel model(open_config(settings), settings.model);
  const bool as_json = arguments.has("json");

  if (arguments.has("search")) {
    SearchResult result = search(arguments, settings, model, machine, ranks);
    if (arguments.has("check")) check_collectives(result.best);
    fmt::print("{}", as_json ? search_json(result) : escaped(search_text(result)));
    return;
  }
  JobPlan plan = plan_job(read_job(settings, model, machine, ranks));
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
  std::ranges::copy(machine_flags(gpu_names()[0]), std::back_inserter(command.flags));
  return command;
}

}  // namespace weft
