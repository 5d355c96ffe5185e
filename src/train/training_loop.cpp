#include "train/training_loop.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include "architecture/inventory.h"
#include "base/clock.h"
#include "optim/learning_rate.h"
#include "parallel/current_error.h"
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

/// What one rank can find out and all must know. Each field is the maximum over the ranks.
struct Status {
  int64_t stop_reason = 0;
  int64_t save_is_due = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;

  bool operator==(const Status&) const = default;
};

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
      while (prepare_step()) step();
    } catch (const AgreedError& error) {
      // Bad data shows before its step begins, so the steps so far are sound and worth keeping.
      if (error.code() == ExitCode::bad_input && state_.step >= first_step_) save();
      finish();
      throw;
    }
    finish();
    if (profile_) progress_.note(profile_->take_table());
    if (state_.step == last_step_) return ExitCode::done;
    progress_.note(fmt::format("Stopped after step {}: {}. {}", state_.step,
                               describe(static_cast<StopReason>(status_.stop_reason)),
                               saver_ ? "Run the same command to go on."
                                      : "Nothing was saved, since checkpoint.every is off."));
    return saver_ ? ExitCode::stopped_early : ExitCode::failed;
  }

 private:
  /// Reads the next batch and counts it, which is the first of a step's two calls to all ranks. Any
  /// stop, error or save is dealt with here. Returns whether there is a further step to take.
  bool prepare_step() {
    BatchCounts own;
    if (state_.step < last_step_) {
      keep_error([&] {
        batch_ = run_.stream.next();
        check_token_types(run_.engine.options().config, batch_);
        own.add(batch_);
      });
    }
    own.alerts = error_ || own_status() != status_ ? 1 : 0;
    counts_ = sum_counts(run_.world, settings_.layout, own);
    if (counts_.alerts > 0) share_status();

    const bool goes_on = state_.step < last_step_ && (!stops() || state_.step < first_step_);
    if (state_.step >= first_step_ && (status_.save_is_due != 0 || stops())) save();
    status_.save_is_due = 0;
    if (saver_) saver_->poll();
    return goes_on;
  }

  /// The other ranks learn of an error in `work` from the next share_status().
  template <class Work>
  void keep_error(const Work& work) {
    try {
      work();
    } catch (const std::exception&) {
      if (!error_) error_ = current_error();
    }
  }

  /// The status that the ranks last shared, with what this rank has seen since.
  Status own_status() const {
    const bool save_is_due = saver_ && state_.step >= first_step_ && saver_->is_due(state_.step);
    return {std::max(status_.stop_reason, static_cast<int64_t>(run_.stopping.reason())),
            save_is_due ? 1 : 0,
            std::max(status_.device_bytes, device_.arena(Space::device).peak_bytes()),
            std::max(status_.host_bytes, device_.arena(Space::host).peak_bytes())};
  }

  void share_status() {
    run_.world.agree([&] {
      if (error_) throw Error(*error_);
    });
    auto values = std::bit_cast<std::array<int64_t, 4>>(own_status());
    run_.world.max(values);
    status_ = std::bit_cast<Status>(values);
  }

  bool stops() const { return status_.stop_reason != 0; }

  void step() {
    if (profile_) profile_->begin_step();
    const int64_t step = state_.step + 1;
    const double lr = learning_rate(settings_.optimizer, step, steps_);
    const StepResult result =
        take_step(run_.world, run_.engine, run_.optimizer, batch_, counts_, step, lr);
    const double seconds = seconds_since(std::exchange(step_start_, Clock::now()));
    advance_state(lr);
    account_time(seconds);
    if (counts_.labelled == 0) {
      progress_.note(
          fmt::format("Step {} has no labelled token and is skipped: {}.", step, why_unlabelled()));
    }
    if (step == first_step_) share_status();  // The first step sets the peaks of memory use.

    MetricsLine line = measure(result, lr, seconds);
    try {
      if (validation_is_due()) add_validation(line);
    } catch (const AgreedError&) {
      record(line);  // The step itself is sound, and will be saved.
      throw;
    }
    record(line);
  }

  const char* why_unlabelled() const {
    return settings_.model.task == ModelTask::masked ? "data.mask-rate picked none"
                                                     : "its prompts fill data.sequence-length";
  }

  void advance_state(double lr) {
    const OptimizerCounters& counters = run_.optimizer.counters();
    ++state_.step;
    state_.tokens += counts_.tokens;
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

  MetricsLine measure(const StepResult& result, double lr, double seconds) {
    const EngineOptions& options = run_.engine.options();
    const double rate = static_cast<double>(counts_.tokens) / seconds;
    const double flops =
        rate * flops_per_token(options.config, options.sequence_length) / run_.world.size();
    MetricsLine line{{"step", state_.step},
                     {"loss", result.metrics.at("loss")},
                     {"grad_norm", result.metrics.at("grad_norm")},
                     {"lr", lr},
                     {"tokens", state_.tokens},
                     {"tokens_per_s", rate},
                     {"tflops", flops / 1e12},
                     {"device_bytes", status_.device_bytes},
                     {"host_bytes", status_.host_bytes}};
    if (const double peak = device_.peak_flops(options.precision); peak > 0) {
      line["mfu"] = flops / peak;
    }
    line.update(result.metrics);
    if (run_.optimizer.scales_loss()) line["loss_scale"] = result.loss_scale;
    if (run_.optimizer.scales_loss() || result.skipped) line["skipped"] = result.skipped;
    if (const auto stall = std::exchange(stall_seconds_, {})) line["checkpoint_stall_s"] = *stall;
    return line;
  }

  void record(const MetricsLine& line) {
    if (metrics_log_) keep_error([&] { metrics_log_->append(line); });
    progress_.step(line);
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

  void add_validation(MetricsLine& line) {
    const int64_t samples = run_.validation.count();
    std::optional<Score> score;
    between_steps([&] {
      score = validate(run_.world, run_.engine, run_.validation, samples, [&] {
        share_status();
        return stops();
      });
    });
    if (!score) return;
    if (score->tokens == 0) {
      progress_.note(fmt::format("Step {} has no valid loss, since no token was scored: {}.",
                                 state_.step, why_unlabelled()));
      return;
    }
    for (const auto& [name, mean] : score->means) line["valid_" + name] = mean;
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

  Batch batch_;  ///< This rank's part of the next step's batch.
  BatchCounts counts_;
  Status status_;
  std::optional<Error> error_;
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
