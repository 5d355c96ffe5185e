#include "train/run_saver.h"

#include <utility>

#include "base/clock.h"
#include "base/units.h"
#include "engine/saved_state.h"
#include "optim/learning_rate.h"
#include "train/output/metrics.h"
#include "train/restore.h"

namespace weft {

RunSaver::RunSaver(const Run& run, CheckpointState& state, Progress& progress,
                   std::function<void()> audit)
    : run_(run),
      state_(state),
      progress_(progress),
      audit_(std::move(audit)),
      writer_(run.world, run.engine.device(), run.lock, run.settings.checkpoint,
              checkpoint_tensors(run.engine.options())),
      saved_step_(state.step) {
  const Settings& settings = run.settings;
  record_keep(settings.checkpoint, state);
  run.world.agree([&] {
    if (run.world.rank() != 0) return;
    history_ = LossHistory::resumed(state, settings.run.dir);
    has_checkpoint_ = path_exists(checkpoint_folder(settings.run.dir, state.step));
    if (settings.train.eval_every > 0) validation_set_ = run.validation.fingerprint();
    // A checkpoint of format 1 has no history, but the metrics show which one was the best. Its
    // losses compete only with each other, since the samples that are scored may have changed.
    if (state.step > 0 && history_.count == 0) {
      read_metrics(settings.run.dir, [&](std::string_view text, int64_t step) {
        if (step == 0 || text.find("valid_loss") == std::string_view::npos) return;
        const auto loss = MetricsLine::parse(text)["valid_loss"];
        if (!loss.is_number() || !path_exists(checkpoint_folder(settings.run.dir, step))) return;
        history_.add_validation_loss("format 1", step, loss.get<double>());
      });
    }
    // The `keep` file protects a milestone even if a later resume omits checkpoint.keep-every.
    for (const auto& [step, folder] : list_checkpoints(settings.run.dir)) {
      if (is_kept_for_good(step)) protect_from_pruning(folder);
    }
  });
  writer_.reserve(checkpoint_segments(run.engine));
  run.stopping.expect_save_of(checkpoint_bytes(run.engine.options()));
}

void RunSaver::add_validation_loss(double loss) {
  validation_ = {state_.step, loss};
  if (state_.step == saved_step_) {
    history_.add_validation_loss(validation_set_, saved_step_, loss);
  } else if (run_.settings.checkpoint.every_steps == 0 && has_checkpoint_) {
    // A save by the clock seldom falls on a validated step, so the next validation stands for it.
    history_.add_validation_loss("next " + validation_set_, saved_step_, loss);
  }
}

bool RunSaver::is_due() const {
  const CheckpointOptions& options = run_.settings.checkpoint;
  const int64_t step = state_.step;
  const bool interval_is_over = options.every_steps > 0
                                    ? step % options.every_steps == 0
                                    : seconds_since(last_save_) >= options.every_seconds;
  return step != saved_step_ &&
         (interval_is_over || is_kept_for_good(step) || step == last_step(run_.settings));
}

bool RunSaver::is_kept_for_good(int64_t step) const {
  const Settings& settings = run_.settings;
  return settings.checkpoint.is_milestone(step) ||
         step == last_stable_step(settings.optimizer, settings.train.steps.value_or(0));
}

void RunSaver::save() {
  finish();
  if (!may_save_ || state_.step == saved_step_) return;
  audit_();
  try {
    start_save();
  } catch (const AgreedError& error) {
    save_again(error);
  }
}

void RunSaver::start_save() {
  saved_step_ = state_.step;
  has_checkpoint_ = true;
  if (validation_ && validation_->step == saved_step_) add_validation_loss(validation_->loss);
  history_.record_in(state_);
  state_.records[spike_window_record] = run_.optimizer.spike_window().text();
  if (run_.settings.optimizer.spike_sigma == 0) state_.records.erase(spike_window_record);
  const std::optional<int64_t> rise = history_.step_before_rise();
  if (std::exchange(announced_rise_, rise) != rise && rise) {
    progress_.note(fmt::format(
        "The loss has risen since step {}. The last checkpoint before that stays until it falls.",
        *rise + 1));
  }
  writer_.save(state_, checkpoint_segments(run_.engine), is_kept_for_good(saved_step_));
  last_save_ = std::chrono::steady_clock::now();
}

void RunSaver::collect(bool wait) {
  try {
    announce(wait ? writer_.finish() : writer_.poll());
  } catch (const AgreedError& error) {
    save_again(error);
  }
}

void RunSaver::save_again(const AgreedError& error) {
  // If the failed save was a milestone and training has gone past it, the job has to end, because
  // only a resume from an earlier checkpoint can produce that step again.
  const bool has_missed_a_step = saved_step_ != state_.step && is_kept_for_good(saved_step_);
  if (!std::exchange(may_save_, false) || error.code() != ExitCode::lost || has_missed_a_step) {
    throw AgreedError(error);
  }
  progress_.note(fmt::format("warning: {}\n  Saving once more.", error.what()));
  if (saved_step_ != state_.step) audit_();
  start_save();
  announce(writer_.finish());
  may_save_ = true;
}

void RunSaver::announce(const std::vector<SaveReport>& reports) {
  for (const SaveReport& report : reports) {
    run_.stopping.record_save(report.total_seconds);
    progress_.note(fmt::format("saved {} ({} in {})", report.folder.string(),
                               format_bytes(report.bytes), format_duration(report.total_seconds)));
  }
}

}  // namespace weft
