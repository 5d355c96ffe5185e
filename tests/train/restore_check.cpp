// restore_check DECK: restores the run's newest checkpoint and takes two steps, twice over in one
// live engine. Prints each step's loss and gradient norm, for the Python tests to compare.
#include "checkpoint/resume.h"
#include "deck/deck.h"
#include "engine/step.h"
#include "train/restore.h"

namespace weft {
namespace {

void restore_twice(World& world, const Settings& deck) {
  const std::shared_ptr<Checkpoint> checkpoint = open_verified(world, deck.run.dir);
  const CheckpointState& saved = checkpoint->state();
  const OpenModel model({.config = saved.config}, deck.model);
  const Settings settings = complete_settings(deck, model, world.size());
  const EngineOptions options = engine_options(settings, model.config);
  const std::unique_ptr<Device> device = open_device(world, settings);
  const std::unique_ptr<Network> network = make_network(world, *device);
  const MemoryPlan plan = reserve_memory(world, *device, *network, options, {});
  Engine engine(plan.applied_to(options), world.rank(), *device, *network);
  Optimizer optimizer(settings.optimizer, settings.train.precision);
  TrainingStream stream(settings.data, batch_share(options, world.rank()));
  for (int round = 0; round < 2; ++round) {
    restore(world, *checkpoint, saved, settings, engine, optimizer, stream);
    for (const int64_t step : {saved.step + 1, saved.step + 2}) {
      const Batch batch = stream.next();
      BatchCounts own;
      own.add(batch);
      StepResult result =
          take_step(world, engine, optimizer, batch, sum_counts(world, options.layout, own), step,
                    settings.optimizer.lr.value());
      say(world, fmt::format("{} {}", result.metrics["loss"], result.metrics["grad_norm"]));
    }
  }
  device->synchronize();
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  weft::World world;
  try {
    if (argc != 2) weft::refuse("usage: restore_check DECK");
    weft::restore_twice(world, weft::read_deck(argv[1], {}));
  } catch (const std::exception& error) {
    world.abort({weft::ExitCode::failed, error.what()});
  }
}
