#include "train/commands.h"

#include "engine/memory_plan.h"
#include "parallel/launch_checks.h"
#include "train/output/run_folder.h"
#include "train/output/summary.h"
#include "train/run_start.h"
#include "train/training_loop.h"

namespace weft {
namespace {

constexpr const char* choice_record = "planner's choice";

void print_data(World& world, const TrainingStream& stream, const ValidationSet& validation,
                int64_t further_steps) {
  for (const SourceSummary& source : stream.sources(further_steps)) {
    say(world, describe_source(source));
  }
  for (const std::string& note : stream.notes()) say(world, "        " + note);
  for (const std::string& note : validation.notes()) say(world, "        " + note);
}

}  // namespace

ExitCode train(World& world, Planner& planner, const Settings& deck) {
  Stopping stopping({.time_limit = deck.run.time_limit_s,
                     .slurm_left = world.rank() == 0 ? slurm_seconds_left() : std::nullopt});
  stopping.watch_start_up(world);
  RunStart start(world, deck);
  Settings job = agreed(world, [&] { return start.complete(); });
  EngineOptions options = engine_options(job, start.model().config);
  foresee_fp8_packs(world, job.data, options);

  const std::unique_ptr<Device> device = open_device(world, job);
  const std::unique_ptr<Network> network = make_network(world, *device);
  const Launched launched{world, *device, *network};
  world.agree([&] { planner.watch_calls(launched, job); });
  std::string choice = planner.choose(launched, job, options, start.saved_record(choice_record));
  MemoryPlan plan = reserve_memory(world, *device, *network, options, duties_of(job));

  const DataOptions data =
      start.prepare_inputs(job.data, [&] { return stopping.interrupts_tokenising(); });
  std::optional<TrainingStream> stream;
  std::optional<ValidationSet> validation;
  BatchShare share;
  const auto open_stream = [&] {
    share = batch_share(options, world.rank());
    stream.emplace(data, share, start.fingerprints());
  };
  world.agree([&] {
    open_stream();
    validation.emplace(data, job.train.eval_samples);
  });
  if (adopt_packing(options, stream->packs(), validation->packs())) {
    // Packs take other memory, so the choice may no longer fit.
    choice = planner.choose(launched, job, options, choice);
    plan = reserve_memory(world, *device, *network, options, duties_of(job));
    if (batch_share(options, world.rank()) != share) world.agree(open_stream);
  }
  const Settings settings = agreed(world, [&] { return start.place(job, *stream); });
  CheckpointState state = agreed(world, [&] { return start.first_state(settings, *stream); });
  state.records[choice_record] = choice;
  if (is_finished(world, settings, state)) {
    say(world, fmt::format("The run has reached step {}, and there is nothing to do.", state.step));
    return ExitCode::done;
  }

  Engine engine(plan.applied_to(options), world.rank(), *device, *network);
  const Forecast forecast = agreed(world, [&] {
    return world.rank() == 0 ? planner.forecast(launched, settings, engine.options()) : Forecast{};
  });
  Optimizer optimizer(settings.optimizer, settings.train.precision);
  print_summary(world, start.model(), engine, plan);
  print_choice(world, settings);
  for (const std::string& remark : forecast.advice) say(world, "note: " + remark);
  start.load(settings, engine, optimizer, *stream);
  print_data(world, *stream, *validation, settings.train.steps.value_or(0) - state.step);
  if (const auto warning = binding_warning(world)) say(world, "warning: " + *warning);

  const RunLock& lock = start.lock();
  world.agree([&] {
    if (world.rank() != 0) return;
    const auto earlier = claim_run_folder(settings.run.dir, state.deck, start.resumed_deck());
    if (!earlier.empty()) say(world, "kept    what run.dir held before, in " + earlier.string());
  });
  start.score_reference(settings, engine, *stream, *validation, state,
                        [&] { return stopping.interrupts_tokenising(); });
  start.finish(settings, engine, state);
  return run_steps({world, settings, *network, engine, optimizer, *stream, *validation, stopping,
                    lock, forecast.tokens_per_s},
                   std::move(state));
}

}  // namespace weft
