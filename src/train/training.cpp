#include "train/training.h"

#include "engine/memory_plan.h"
#include "engine/saved_state.h"
#include "io/atomic_file.h"
#include "parallel/launch_checks.h"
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

/// Fills the engine's weights and moments, and returns the optimizer that goes with them.
Optimizer load_state(World& world, Engine& engine, RunStart& start, const Settings& settings) {
  Optimizer optimizer(settings.optimizer, settings.train.precision);
  world.agree([&] {
    Checkpoint* checkpoint = start.checkpoint();
    if (const auto& weights = start.model().weights;
        checkpoint != nullptr && weights && !weights->absent().empty()) {
      refuse(
          "{} has no {}, and a resume cannot add a head. Name it in model.path, with a new run.dir",
          checkpoint->folder().string(), weights->absent().front());
    }
    load_weights(engine, start.model());
    const bool has_moments = restore_moments(engine, checkpoint);
    if (checkpoint == nullptr) return;
    if (!has_moments) say(world, "        the optimizer has changed, so its moments start at 0");
    const CheckpointState& saved = checkpoint->state();
    optimizer.restore({has_moments ? saved.updates : 0, saved.loss_scale, saved.good_steps},
                      was_trained_in_fp16(saved));
  });
  start.close_files();
  engine.store().share_weights();
  return optimizer;
}

void write_deck(const std::filesystem::path& run_dir, const std::string& text) {
  // The file may be the very deck that this run was started with.
  AtomicFile file(run_dir / "deck.ini");
  file.append(text);
  file.publish();
}

}  // namespace

ExitCode train(World& world, Settings settings) {
  Stopping stopping({.time_limit = settings.run.time_limit_s,
                     .slurm_left = world.rank() == 0 ? slurm_seconds_left() : std::nullopt});
  RunStart start(world, settings);
  world.agree([&] { complete_settings(settings, start.model(), world.size()); });
  EngineOptions options = engine_options(settings, start.model().config);

  const std::unique_ptr<Device> device = open_device(world, settings);
  const std::unique_ptr<Network> network = make_network(world, *device);
  const MemoryPlan plan = reserve_memory(world, *device, *network, options, duties_of(settings));

  prepare_sources(world, settings.data, true);
  std::optional<TrainingStream> stream;
  std::optional<ValidationSet> validation;
  world.agree([&] {
    stream.emplace(settings.data, batch_share(options, world.rank()));
    validation.emplace(settings.data);
  });
  CheckpointState state = start.resume(settings, *stream);
  if (state.step >= last_step(settings)) {
    say(world, fmt::format("The run has reached step {}, and there is nothing to do.", state.step));
    return ExitCode::done;
  }

  Engine engine(options, world.rank(), *device, *network);
  print_summary(world, start.model(), engine, plan);
  print_data(world, *stream, *validation, settings.train.steps.value_or(0) - state.step);
  if (const auto warning = binding_warning(world)) say(world, "warning: " + *warning);
  Optimizer optimizer = load_state(world, engine, start, settings);

  const RunLock& lock = start.lock();
  world.agree([&] {
    if (world.rank() == 0) write_deck(settings.run.dir, state.deck);
  });
  return run_steps(
      {world, settings, *network, engine, optimizer, *stream, *validation, stopping, lock},
      std::move(state));
}

}  // namespace weft
