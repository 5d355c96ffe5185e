#include "train/training_loop.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "architecture/inventory.h"
#include "base/clock.h"
#include "optim/learning_rate.h"
#include "parallel/slow_ranks.h"
#include "train/output/metrics.h"
#include "train/output/progress.h"
#include "train/output/step_profile.h"
#include "train/run_saver.h"
#include "train/run_start.h"
#include "train/setup.h"
#include "train/validation.h"

namespace weft {
namespace {

using Clock = std::chrono::steady_clock;

class TrainingLoop {
 public:
  TrainingLoop(const Run& run, CheckpointState state)
      : run_(run),
        settings_(run.settings),
        device_(run.engine.device()),
        state_(std::move(state)),
        steps_(settings_.train.steps.value_or(0)),
        first_step_(state_.step + 1),
        last_step_(last_step(settings_)),
        progress_(state_.step, last_step_, run.world.rank() == 0 ? stdout : nullptr),
        slow_ranks_(run.world, run.network, settings_.layout) {
    run.world.agree([&] {
      if (run.world.rank() == 0) metrics_log_.emplace(settings_.run.dir, state_.step);
    });
    if (!settings_.checkpoint.off()) saver_.emplace(run, progress_);
    if (settings_.run.profile) profile_.emplace(device_.profile());
  }

  ExitCode run() {
    try {
      while (state_.step < last_step_ && stop_reason_ == StopReason::none) step();
    } catch (const AgreedError& error) {
      // Bad data shows before its step begins, so the steps so far are sound and worth keeping.
      if (error.code() == ExitCode::bad_input && state_.step >= first_step_) save();
      finish();
      throw;
    }
    finish();
    if (profile_) progress_.note(profile_->take_table());
    if (state_.step == last_step_) return ExitCode::done;
    progress_.note(fmt::format("Stopped after step {}: {}. {}", state_.step, describe(stop_reason_),
                               saver_ ? "Run the same command to go on."
                                      : "Nothing was saved, since checkpoint.every is off."));
    return saver_ ? ExitCode::stopped_early : ExitCode::failed;
  }

 private:
  void step() {
    if (profile_) profile_->begin_step();
    const Batch batch = agreed(run_.world, [&] { return run_.stream.next(); });
    const int64_t step = state_.step + 1;
    const double lr = learning_rate(settings_.optimizer, step, steps_);
    const StepResult result = take_step(run_.world, run_.engine, run_.optimizer, batch, step, lr);
    const double seconds = seconds_since(std::exchange(step_start_, Clock::now()));
    advance_state(result, lr);
    account_time(seconds);
    if (result.labelled == 0) {
      progress_.note(
          fmt::format("Step {} has no labelled token and is skipped: {}.", step, why_unlabelled()));
    }

    StepMetrics metrics = measure(result, lr, seconds);
    try {
      if (validation_is_due()) add_validation(metrics);
    } catch (const AgreedError&) {
      record(metrics);  // The step itself is sound, and will be saved.
      throw;
    }
    record(metrics);

    const bool save_is_due = agree_on_time();
    if (save_is_due || stop_reason_ != StopReason::none) save();
    if (saver_) saver_->poll();
  }

  const char* why_unlabelled() const {
    return settings_.model.task == ModelTask::masked ? "data.mask-rate picked none"
                                                     : "its prompts fill data.sequence-length";
  }

  void advance_state(const StepResult& result, double lr) {
    const OptimizerCounters& counters = run_.optimizer.counters();
    ++state_.step;
    state_.tokens += result.tokens;
    state_.updates = counters.updates;
    state_.loss_scale = counters.loss_scale;
    state_.good_steps = counters.good_steps;
    // Not left to the save, which may follow a batch that failed halfway.
    state_.data_position = run_.stream.position();
    record_learning_rate(state_, lr);
  }

  void account_time(double seconds) {
    run_.stopping.record_step(seconds);
    if (profile_) profile_->end_step(seconds);
    if (const auto warning = slow_ranks_.after_step(seconds)) {
      progress_.note("warning: " + *warning);
    }
  }

  StepMetrics measure(const StepResult& result, double lr, double seconds) {
    const EngineOptions& options = run_.engine.options();
    std::array peaks{device_.arena(Space::device).peak_bytes(),
                     device_.arena(Space::host).peak_bytes()};
    run_.world.max(peaks);
    const double rate = static_cast<double>(result.tokens) / seconds;
    const double flops =
        rate * flops_per_token(options.config, options.sequence_length) / run_.world.size();
    StepMetrics metrics{.step = state_.step,
                        .loss = result.loss,
                        .grad_norm = result.gradient_norm,
                        .lr = lr,
                        .tokens = state_.tokens,
                        .tokens_per_s = rate,
                        .tflops = flops / 1e12,
                        .device_bytes = peaks[0],
                        .host_bytes = peaks[1],
                        .checkpoint_stall_s = std::exchange(stall_seconds_, std::nullopt)};
    if (const double peak = device_.peak_flops(options.precision); peak > 0) {
      metrics.mfu = flops / peak;
    }
    if (options.config.moe.experts > 0 && result.labelled > 0) {
      metrics.balance_loss = result.balance_loss;
      metrics.expert_load_max = result.expert_load_max;
    }
    if (run_.optimizer.scales_loss()) metrics.loss_scale = result.loss_scale;
    if (run_.optimizer.scales_loss() || result.skipped) metrics.skipped = result.skipped;
    return metrics;
  }

  void record(const StepMetrics& metrics) {
    run_.world.agree([&] {
      if (metrics_log_) metrics_log_->append(metrics);
    });
    progress_.step(metrics);
  }

  /// All ranks learn whether to stop. Returns whether a save is due.
  bool agree_on_time() {
    const bool is_due = saver_ && saver_->is_due(state_.step);
    std::array flags{static_cast<int64_t>(std::max(stop_reason_, run_.stopping.reason())),
                     int64_t{is_due}};
    run_.world.max(flags);
    stop_reason_ = static_cast<StopReason>(flags[0]);
    return flags[1] != 0;
  }

  /// Runs work that belongs to no step, and so to no step's speed.
  template <class Work>
  void between_steps(const Work& work) {
    device_.synchronize();
    const Clock::time_point start = Clock::now();
    profile_ ? profile_->leave_out(work) : work();
    step_start_ += Clock::now() - start;
  }

  bool validation_is_due() const {
    const int64_t every = settings_.train.eval_every;
    return every > 0 && run_.validation.count() > 0 &&
           (state_.step % every == 0 || state_.step == steps_);
  }

  void add_validation(StepMetrics& metrics) {
    const int64_t count = run_.validation.count();
    const int64_t samples = std::min(settings_.train.eval_samples.value_or(count), count);
    std::optional<Score> score;
    between_steps([&] {
      score = validate(run_.world, run_.engine, run_.validation, samples, [&] {
        agree_on_time();
        return stop_reason_ != StopReason::none;
      });
    });
    if (!score) return;
    if (score->tokens == 0) {
      progress_.note(fmt::format("Step {} has no valid loss, since no token was scored: {}.",
                                 state_.step, why_unlabelled()));
      return;
    }
    metrics.valid_loss = score->loss;
    metrics.valid_accuracy = score->accuracy;
  }

  void save() {
    if (!saver_) return;
    between_steps([&] {
      run_.world.agree([&] {
        // Or a node's crash could leave the checkpoint ahead of the metrics.
        if (metrics_log_) metrics_log_->sync();
      });
      stall_seconds_ = saver_->save(state_);
    });
  }

  void finish() {
    device_.synchronize();
    if (saver_) saver_->finish();
  }

  const Run& run_;
  const Settings& settings_;
  Device& device_;
  CheckpointState state_;
  int64_t steps_;
  int64_t first_step_;
  int64_t last_step_;
  Progress progress_;
  SlowRanks slow_ranks_;
  std::optional<MetricsLog> metrics_log_;  ///< On rank 0.
  std::optional<RunSaver> saver_;
  std::optional<StepProfile> profile_;

  StopReason stop_reason_ = StopReason::none;
  /// Steps are timed from one's wait for the device to the next's, so each includes one update.
  Clock::time_point step_start_ = Clock::now();
  std::optional<double> stall_seconds_;  ///< Of a save that the next line has yet to report.
};

}  // namespace

int64_t last_step(const Settings& settings) {
  const int64_t steps = settings.train.steps.value_or(0);
  return std::min(steps, settings.run.stop_at.value_or(steps));
}

ExitCode run_steps(const Run& run, CheckpointState state) {
  TrainingLoop loop(run, std::move(state));
  try {
    return loop.run();
  } catch (const AgreedError&) {
    throw;
  } catch (const Error& error) {
    // Unwinding would wait for streams that wait for the other ranks.
    run.world.abort(error);
  }
}

}  // namespace weft
