#include "train/run_saver.h"

#include "base/clock.h"
#include "base/units.h"
#include "engine/saved_state.h"
#include "optim/learning_rate.h"

namespace weft {

RunSaver::RunSaver(const Run& run, Progress& progress)
    : run_(run),
      progress_(progress),
      writer_(run.world, run.engine.device(), run.lock, run.settings.checkpoint,
              checkpoint_tensors(run.engine.options())) {
  writer_.reserve(checkpoint_segments(run.engine));
  run.stopping.expect_save_of(checkpoint_bytes(run.engine.options()));
}

bool RunSaver::is_due(int64_t step) const {
  const CheckpointOptions& options = run_.settings.checkpoint;
  const bool interval_is_over = options.every_steps > 0
                                    ? step % options.every_steps == 0
                                    : seconds_since(last_save_) >= options.every_seconds;
  return interval_is_over || options.is_milestone(step) || is_branch_point(step) ||
         step == last_step(run_.settings);
}

double RunSaver::save(const CheckpointState& state) {
  const double seconds = writer_.save(state, checkpoint_segments(run_.engine),
                                      /*keep_for_good=*/is_branch_point(state.step));
  last_save_ = std::chrono::steady_clock::now();
  return seconds;
}

bool RunSaver::is_branch_point(int64_t step) const {
  const Settings& settings = run_.settings;
  return step == last_stable_step(settings.optimizer, settings.train.steps.value_or(0));
}

void RunSaver::announce(const std::vector<SaveReport>& reports) {
  for (const SaveReport& report : reports) {
    run_.stopping.record_save(report.total_seconds);
    progress_.note(fmt::format("saved {} ({} in {})", report.folder.string(),
                               format_bytes(report.bytes), format_duration(report.total_seconds)));
  }
}

}  // namespace weft
