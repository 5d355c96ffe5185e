// The training loop. Its rule is that the finished steps are saved before anything ends a run whose
// weights are sound, be it a signal, a time limit or an error.
#include "train/training_loop.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <thread>

#include "architecture/inventory.h"
#include "base/clock.h"
#include "optim/learning_rate.h"
#include "parallel/slow_ranks.h"
#include "parallel/world.h"
#include "train/audit.h"
#include "train/output/metrics.h"
#include "train/output/progress.h"
#include "train/output/speed_summary.h"
#include "train/output/step_profile.h"
#include "train/replay.h"
#include "train/run_saver.h"
#include "train/run_start.h"
#include "train/setup.h"
#include "train/validation.h"

namespace weft {
namespace {

using Clock = std::chrono::steady_clock;

/// If a step's line of metrics could not be written, its checkpoint holds it under this name.
constexpr const char* unwritten_line_record = "unwritten metrics";
/// An update that raises the loss of its own batch by more than this has ruined the weights.
constexpr double ruinous_rise = 1;
/// Hardware whose errors come closer together than this has to be given up.
constexpr int64_t steps_between_tolerated_errors = 1000;

bool validation_is_due(const Settings& settings, int64_t step) {
  const int64_t every = settings.train.eval_every;
  return every > 0 && settings.data.validates() && step > 0 &&
         (step % every == 0 || step == settings.train.steps);
}

/// Finds out whether the previous job validated and logged the step that this job resumes from.
/// Only rank 0 reads the metrics.
struct SavedStep {
  SavedStep(const World& world, const Settings& settings, const CheckpointState& state) {
    const bool is_due = validation_is_due(settings, state.step);
    const bool has_record = state.records.contains(unwritten_line_record);
    if (world.rank() != 0 || !(is_due || has_record)) return;
    read_metrics(settings.run.dir, [&](std::string_view text, int64_t step) {
      if (step == state.step) line = MetricsLine::parse(text);
    });
    is_unwritten = has_record && line.is_null();
    if (is_unwritten) line = MetricsLine::parse(state.records.at(unwritten_line_record));
    is_validated = line.contains("valid_loss") && line["valid_loss"].is_number();
    needs_validation = is_due && !line.is_null() && !is_validated;
  }

  MetricsLine line;
  bool is_unwritten = false;
  bool is_validated = false;
  bool needs_validation = false;
};

/// Facts that one rank observes and all ranks must act on. Each is reduced with a maximum.
struct Status {
  int64_t stop_reason = 0;
  int64_t save_is_due = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  int64_t found_damage = 0;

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
        audited_step_(state_.step),
        progress_(state_.step, last_step_, run.world.rank() == 0 ? stdout : nullptr),
        slow_ranks_(run.world, run.network, settings_.layout),
        speed_(device_, run.engine.mesh(), run.planned_tokens_per_s) {
    if (!settings_.checkpoint.off()) {
      saver_.emplace(run, state_, progress_, [this] { run_audit(AuditDepth::as_they_are); });
    }
    if (settings_.run.profile) profile_.emplace(device_.profile());
  }

  ExitCode run() {
    try {
      open_metrics();
      run_.engine.store().settle_checksums(true);  // The first update is compared with these.
      while (prepare_step()) step();
      finish();
      share_status();  // The last save may have failed to sync the metrics.
    } catch (const HardwareFault&) {
      finish_audited_save();
      throw;
    } catch (const AgreedError& error) {
      save_before_failing(dynamic_cast<const NotFinite*>(&error) != nullptr);
      throw;
    }
    if (const auto speed = speed_.finish(run_.world)) progress_.note(*speed);
    if (profile_ && state_.step >= first_step_) progress_.note(profile_->take_table());
    constexpr const char* unsaved = "Nothing was saved, since checkpoint.every is off.";
    if (state_.step >= last_step_ && !validation_was_stopped_) {
      if (!saver_) progress_.note(unsaved);
      return ExitCode::done;
    }
    progress_.note(fmt::format(
        "Stopped {} step {}: {}. {}", validation_was_stopped_ ? "in the validation of" : "after",
        state_.step, describe(stop_reason()), saver_ ? "Run the same command to go on." : unsaved));
    return saver_ ? ExitCode::stopped_early : ExitCode::failed;
  }

 private:
  /// Opens the metrics, after making up any validation that the resumed step lacks.
  void open_metrics() {
    SavedStep saved = agreed(run_.world, [&] { return SavedStep(run_.world, settings_, state_); });
    state_.records.erase(unwritten_line_record);
    if (saved.is_validated && saver_) saver_->add_validation_loss(saved.line["valid_loss"]);
    if (run_.world.any(saved.needs_validation)) add_validation(saved.line);
    const bool has_changed = saved.needs_validation && !validation_was_stopped_;
    if (has_changed)
      progress_.note(fmt::format("step {}{}", state_.step, describe_validation(saved.line)));
    run_.world.agree([&] {
      if (run_.world.rank() != 0) return;
      metrics_log_.emplace(settings_.run.dir, state_.step,
                           has_changed || saved.is_unwritten ? saved.line : MetricsLine());
    });
  }

  /// Reads the next batch and sums its counts over all ranks, which is the first of a step's two
  /// MPI collectives. Stop requests, errors and saves are handled here. Returns whether to take
  /// another step.
  bool prepare_step() {
    BatchCounts own;
    if (state_.step < last_step_) {
      keep_error([&] {
        next_.batch = run_.stream.next();
        check_token_types(run_.engine.options().config, next_.batch);
        own.add(next_.batch);
      });
    }
    own.alerts = error_ || own_status() != status_ ? 1 : 0;
    next_.counts = sum_counts(run_.world, settings_.layout, own);
    if (next_.counts.alerts > 0) share_status();

    const bool stops = must_stop();
    if (std::exchange(status_.save_is_due, 0) != 0 || stops) save();
    if (audit_is_due()) run_audit(AuditDepth::as_last_read);
    if (saver_) saver_->poll();
    return state_.step < last_step_ && !stops;
  }

  bool audit_is_due() const {
    const int64_t every = settings_.run.audit_every;
    return status_.found_damage != 0 ||
           (every > 0 && state_.step % every == 0 && state_.step != audited_step_);
  }

  void run_audit(AuditDepth depth) {
    if (settings_.run.audit_every == 0) return;
    audit(run_.world, run_.engine, state_.step, depth, settings_.run.dir);
    audited_step_ = state_.step;
  }

  /// Runs `work` and stores any error. The next share_status() throws it on all ranks.
  template <class Work>
  void keep_error(const Work& work) {
    try {
      work();
    } catch (const std::exception&) {
      if (!error_) error_ = current_error();
    }
  }

  /// Returns the last shared status, updated with what this rank has seen since.
  Status own_status() const {
    return {static_cast<int64_t>(std::max(stop_reason(), run_.stopping.reason())),
            saver_ && saver_->is_due() ? 1 : 0,
            std::max(status_.device_bytes, device_.arena(Space::device).peak_bytes()),
            std::max(status_.host_bytes, device_.arena(Space::host).peak_bytes()),
            run_.engine.store().found_damage() ? 1 : 0};
  }

  void share_status() {
    run_.world.agree([&] {
      if (error_) throw Error(*error_);
    });
    auto values = std::bit_cast<std::array<int64_t, 5>>(own_status());
    run_.world.max(values);
    status_ = std::bit_cast<Status>(values);
  }

  StopReason stop_reason() const { return static_cast<StopReason>(status_.stop_reason); }

  /// However short its time limit, a job makes up the validation that it owes and takes one step.
  /// Otherwise a run could be requeued for ever without progress.
  bool must_stop() const {
    return state_.step < first_step_ ? is_signal(stop_reason()) : stop_reason() != StopReason::none;
  }

  void step() {
    if (profile_) profile_->begin_step();
    speed_.begin_step();
    const int64_t step = state_.step + 1;
    const BatchCounts counts = next_.counts;
    const double lr = learning_rate(settings_.optimizer, step, steps_);
    const StepResult result = take_or_replay(step, lr);
    const double seconds = seconds_since(std::exchange(step_start_, Clock::now()));
    advance_state(counts, lr);
    account_time(seconds);
    speed_.end_step(seconds, counts.tokens);
    if (counts.labelled == 0) {
      progress_.note(
          fmt::format("Step {} has no labelled token and is skipped: {}.", step, why_unlabelled()));
    } else if (result.is_spike) {
      progress_.note(fmt::format(
          "Step {} is a spike and is skipped: its loss is {:.4f} and its gradient norm {:.4g}.",
          step, result.metrics.at("loss"), result.metrics.at("grad_norm")));
    } else if (const double loss = result.metrics.at("loss"); std::isfinite(loss)) {
      learned_ = {std::move(next_), step, loss};
      if (saver_) saver_->add_training_loss(loss);
    }
    if (step == first_step_) share_status();  // The first step sets the peaks of memory use.

    MetricsLine line = measure(result, counts, lr, seconds);
    try {
      if (step == steps_) refuse_untrained_model();
      if (validation_is_due(settings_, step)) add_validation(line);
    } catch (const AgreedError&) {
      record(line);
      throw;
    }
    record(line);
  }

  StepResult take_or_replay(int64_t step, double lr) {
    try {
      return take_step(run_.world, run_.engine, run_.optimizer, next_.batch, next_.counts, step,
                       lr);
    } catch (const NotFinite&) {
      run_audit(AuditDepth::as_they_are);  // A lasting fault would break the replay too.
    }
    StepResult result = replay_step(run_, next_.batch, next_.counts, step, lr);
    const std::string finding = fmt::format(
        "step {} was not finite, but its replay was, so a device or link has made an error", step);
    const std::optional<int64_t> earlier = std::exchange(replayed_step_, step);
    if (!earlier || step - *earlier > steps_between_tolerated_errors) {
      progress_.note(fmt::format("warning: {}. The run goes on from the replay.", finding));
    } else if (!error_) {
      error_ =
          Error(ExitCode::lost, fmt::format("{}, as at step {}. Run the same command, on other "
                                            "nodes if possible, to go on",
                                            finding, *earlier));
    }
    return result;
  }

  const char* why_unlabelled() const {
    return settings_.model.task == ModelTask::masked ? "data.mask-rate picked none"
                                                     : "its prompts fill data.sequence-length";
  }

  void refuse_untrained_model() const {
    if (state_.updates > 0 || learned_ || settings_.model.task == ModelTask::masked) return;
    throw AgreedError(ExitCode::bad_input,
                      "nothing was trained, because every prompt of every step fills "
                      "data.sequence-length. Raise it");
  }

  void advance_state(const BatchCounts& counts, double lr) {
    const OptimizerCounters& counters = run_.optimizer.counters();
    ++state_.step;
    state_.tokens += counts.tokens;
    state_.updates = counters.updates;
    state_.loss_scale = counters.loss_scale;
    state_.good_steps = counters.good_steps;
    // The position is recorded now, because the next batch is read before this step is saved.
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

  MetricsLine measure(const StepResult& result, const BatchCounts& counts, double lr,
                      double seconds) {
    const EngineOptions& options = run_.engine.options();
    const double rate = static_cast<double>(counts.tokens) / seconds;
    const int64_t length = options.packs ? counts.typical_length() : options.sequence_length;
    const double flops = rate * flops_per_token(options.config, length) / run_.world.size();
    MetricsLine line{{"step", state_.step},
                     {"loss", result.metrics.at("loss")},
                     {"grad_norm", result.metrics.at("grad_norm")},
                     {"lr", lr},
                     {"tokens", state_.tokens},
                     {"epoch", run_.stream.epoch()},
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
    for (const auto& [name, norms] : result.layer_norms) line[name] = norms;
    if (const auto stall = std::exchange(stall_seconds_, {})) line["checkpoint_stall_s"] = *stall;
    if (state_.step == first_step_ && first_step_ > 1) line["resumed"] = true;
    return line;
  }

  void record(const MetricsLine& line) {
    progress_.step(line);
    if (!metrics_log_) return;
    try {
      metrics_log_->append(line);
    } catch (const Error&) {
      // Reopening the files repairs a partly written line and replaces a stale NFS handle.
      std::this_thread::sleep_for(std::chrono::seconds(1));
      keep_error([&] { metrics_log_.emplace(settings_.run.dir, state_.step, line); });
      if (!metrics_log_) state_.records[unwritten_line_record] = line.dump();
    }
  }

  /// Runs work that must not count towards any step's speed, and returns its duration in seconds.
  template <class Work>
  double between_steps(const Work& work) {
    speed_.pause();
    device_.synchronize();
    const Clock::time_point start = Clock::now();
    profile_ ? profile_->leave_out(work) : work();
    step_start_ += Clock::now() - start;
    return seconds_since(start);
  }

  void add_validation(MetricsLine& line) {
    std::optional<Score> score;
    between_steps([&] {
      score = validate(run_.world, run_.engine, run_.validation, [&] {
        share_status();
        return must_stop();
      });
    });
    validation_was_stopped_ = !score;
    if (!score) return;
    if (score->tokens == 0) {
      progress_.note(fmt::format("Step {} has no valid loss, since no token was scored: {}.",
                                 state_.step, why_unlabelled()));
      return;
    }
    for (const auto& [name, mean] : score->means) line["valid_" + name] = mean;
    line["valid"] = score->sources_as_json();
    const double loss = score->means.at("loss");
    if (!std::isfinite(loss)) {
      run_audit(AuditDepth::as_they_are);  // A fault would be the likelier cause.
      throw NotFinite(
          fmt::format("the validation of step {} is not finite: its loss is {}. Lower "
                      "optimizer.lr, or try a wider train.precision",
                      state_.step, loss));
    }
    if (saver_) saver_->add_validation_loss(loss);
  }

  void save() {
    if (!saver_) return;
    stall_seconds_ = between_steps([&] {
      // Otherwise a node's crash could leave the checkpoint ahead of the metrics.
      if (metrics_log_) keep_error([&] { metrics_log_->sync(); });
      saver_->save();
    });
  }

  void finish() {
    device_.synchronize();
    if (saver_) saver_->finish();
  }

  /// A loss that is not finite is caused either by the batch or by the weights. To tell which, this
  /// scores the last batch that the weights were trained on: sound weights still fit it.
  bool weights_are_sound() {
    const auto& [input, step, loss] = *learned_;
    Engine& engine = run_.engine;
    engine.store().discard_gradients();
    const GradientScales scales = gradient_scales(input.counts, 1, engine.options());
    const PassSums sums = engine.compute_gradients(input.batch, step, scales);
    return sum_metrics(run_.world, engine.options(), sums, input.counts).at("loss") <
           loss + ruinous_rise;
  }

  /// Lets a save that is still being written end. It had passed its audit when it began.
  void finish_audited_save() {
    try {
      if (saver_) saver_->stop_saving();
      finish();
    } catch (const AgreedError& error) {
      progress_.note(fmt::format("warning: {}", error.what()));
    }
  }

  void save_before_failing(bool is_not_finite) {
    try {
      if (saver_ && is_not_finite) saver_->stop_pruning();
      if (saver_ && learned_ && is_not_finite && !weights_are_sound()) {
        progress_.note(
            fmt::format("Step {} has ruined the weights, so nothing more is saved.", state_.step));
        saver_->stop_saving();
      }
      if (learned_) save();
      finish();
    } catch (const HardwareFault&) {
      throw;  // It may well have caused the first error.
    } catch (const AgreedError& error) {
      // The first error is the one that ends the run.
      progress_.note(fmt::format("warning: {}", error.what()));
    }
  }

  /// This rank's part of a global batch, and the counts of the whole batch.
  struct Input {
    Batch batch;
    BatchCounts counts;
  };

  struct LearnedInput {
    Input input;
    int64_t step = 0;
    double loss = 0;
  };

  const Run& run_;
  const Settings& settings_;
  Device& device_;
  CheckpointState state_;
  int64_t steps_;
  int64_t first_step_;
  int64_t last_step_;
  int64_t audited_step_;
  Progress progress_;
  SlowRanks slow_ranks_;
  SpeedSummary speed_;
  std::optional<MetricsLog> metrics_log_;  ///< Only rank 0 has one.
  std::optional<RunSaver> saver_;
  std::optional<StepProfile> profile_;

  Input next_;
  std::optional<LearnedInput> learned_;  ///< This job's last step that had a loss.
  Status status_;
  std::optional<Error> error_;
  std::optional<int64_t> replayed_step_;
  bool validation_was_stopped_ = false;
  /// A step is timed from the previous step's device synchronisation to its own, so each
  /// measurement includes one optimizer update.
  Clock::time_point step_start_ = Clock::now();
  std::optional<double> stall_seconds_;  ///< A save's stall, to report in the next line.
};

}  // namespace

int64_t last_step(const Settings& settings) {
  const int64_t steps = settings.train.steps.value_or(0);
  return std::min(steps, settings.run.stop_at.value_or(steps));
}

bool is_finished(World& world, const Settings& settings, const CheckpointState& state) {
  if (state.step < last_step(settings)) return false;
  const SavedStep saved = agreed(world, [&] { return SavedStep(world, settings, state); });
  return !world.any(saved.is_unwritten || saved.needs_validation);
}

ExitCode run_steps(const Run& run, CheckpointState state) {
  run.stopping.end_start_up();
  TrainingLoop loop(run, std::move(state));
  try {
    return loop.run();
  } catch (const AgreedError&) {
    throw;
  } catch (const Error& error) {
    // Unwinding the stack would wait for streams that are blocked on the other ranks.
    run.world.abort(error);
  }
}

}  // namespace weft
