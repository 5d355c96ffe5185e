#include "train/commands.h"

#include "engine/memory_plan.h"
#include "parallel/launch_checks.h"
#include "train/output/run_folder.h"
#include "train/output/summary.h"
#include "train/run_start.h"
#include "train/training_loop.h"

namespace weft {
namespace {

void print_data(World& world, const TrainingStream& stream, const ValidationSet& validation,
                int64_t further_steps) {
  for (const SourceSummary& source : stream.sources(further_steps)) {
    say(world, describe_source(source));
  }
  for (const std::string& note : stream.notes()) say(world, "        " + note);
  for (const std::string& note : validation.notes()) say(world, "        " + note);
}

}  // namespace

ExitCode train(World& world, const Settings& deck) {
  Stopping stopping({.time_limit = deck.run.time_limit_s,
                     .slurm_left = world.rank() == 0 ? slurm_seconds_left() : std::nullopt});
  stopping.watch_start_up(world);
  RunStart start(world, deck);
  const Settings job = agreed(world, [&] { return start.complete(); });
  EngineOptions options = engine_options(job, start.model().config);

  const std::unique_ptr<Device> device = open_device(world, job);
  const std::unique_ptr<Network> network = make_network(world, *device);
  MemoryPlan plan = reserve_memory(world, *device, *network, options, duties_of(job));

  const DataOptions data =
      start.prepare_inputs(job.data, [&] { return stopping.interrupts_tokenising(); });
  std::optional<TrainingStream> stream;
  std::optional<ValidationSet> validation;
  world.agree([&] {
    stream.emplace(data, batch_share(options, world.rank()), start.fingerprints());
    validation.emplace(data, job.train.eval_samples);
  });
  const Settings settings = agreed(world, [&] { return start.place(job, *stream); });
  CheckpointState state = agreed(world, [&] { return start.first_state(settings, *stream); });
  if (is_finished(world, settings, state)) {
    say(world, fmt::format("The run has reached step {}, and there is nothing to do.", state.step));
    return ExitCode::done;
  }

  if (adopt_packing(options, stream->packs(), validation->packs())) {
    plan = reserve_memory(world, *device, *network, options, duties_of(job));
  }
  Engine engine(plan.applied_to(options), world.rank(), *device, *network);
  Optimizer optimizer(settings.optimizer, settings.train.precision);
  print_summary(world, start.model(), engine, plan);
  start.load(settings, engine, optimizer, *stream);
  print_data(world, *stream, *validation, settings.train.steps.value_or(0) - state.step);
  if (const auto warning = binding_warning(world)) say(world, "warning: " + *warning);

  const RunLock& lock = start.lock();
  world.agree([&] {
    if (world.rank() != 0) return;
    const auto earlier = claim_run_folder(settings.run.dir, state.deck, start.resumed_deck());
    if (!earlier.empty()) say(world, "kept    what run.dir held before, in " + earlier.string());
  });
  start.finish(settings, engine, state);
  return run_steps(
      {world, settings, *network, engine, optimizer, *stream, *validation, stopping, lock},
      std::move(state));
}

}  // namespace weft
