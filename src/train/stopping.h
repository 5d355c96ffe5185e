// Decides when a run saves and stops early: on a signal, or shortly before a time limit.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "parallel/world.h"

namespace weft {

/// After this call, the signals that request a stop only set a flag. Call it before MPI starts,
/// since an early signal would otherwise kill the rank. The constructor of Stopping calls it too.
void catch_stop_signals();

/// Returns the seconds until Slurm ends this job, if this is a Slurm job with a time limit. It may
/// query the Slurm controller, so call it on one rank only.
std::optional<double> slurm_seconds_left();

/// The values are ordered so that the maximum over all ranks is the reason to report.
enum class StopReason {
  none,
  slurm_end,
  time_limit,
  broken_pipe,
  cpu_limit,
  hang_up,
  interrupt,
  terminate_signal,
  second_user_signal,
  warning_signal,
};

inline bool is_signal(StopReason reason) { return reason > StopReason::time_limit; }

/// Returns a phrase such as "SIGUSR1 arrived" or "run.time-limit is near".
std::string describe(StopReason reason);

/// Tracks whether this rank wants to stop. The caller takes the maximum of reason() over all ranks
/// at points that they all reach: after each step and between validation batches.
class Stopping {
 public:
  using Clock = std::chrono::steady_clock;

  struct Limits {
    /// run.time-limit in seconds, counted from `start`.
    std::optional<double> time_limit;
    /// The result of slurm_seconds_left(), counted from now. Only one rank needs to know it.
    std::optional<double> slurm_left;
    Clock::time_point start = Clock::now();
  };

  explicit Stopping(const Limits& limits);

  /// Starts a thread that runs until end_start_up() and aborts the job if a stop signal goes
  /// unanswered for a few seconds. That is safe because start-up has no work to save, and leaves
  /// its files consistent wherever it is interrupted.
  void watch_start_up(World& world);
  void end_start_up() { start_up_watch_ = {}; }
  /// Tokenising keeps its finished files, so a time limit may interrupt it too. The first seconds
  /// are exempt, so that even a very short job makes progress.
  bool interrupts_tokenising() const;

  /// Records the duration of a step, or of whatever else lies between two calls of reason().
  void record_step(double seconds);
  /// Records the time from the start of a save until its publication, including background work.
  void record_save(double seconds);
  /// Until a save has been measured, its duration is estimated from the checkpoint's size.
  void expect_save_of(int64_t bytes);

  /// Returns why to stop: a signal has arrived, or another step and a save might not end in time.
  StopReason reason(Clock::time_point now = Clock::now()) const;

 private:
  struct Deadline {
    Clock::time_point end;
    double length = 0;  ///< The seconds from the start to `end`.
  };

  bool near(const std::optional<Deadline>& deadline, Clock::time_point now) const;

  Clock::time_point start_;
  std::optional<Deadline> time_limit_;
  std::optional<Deadline> slurm_end_;
  double step_seconds_ = 0;
  double guessed_save_seconds_ = 0;
  std::optional<double> save_seconds_;
  std::jthread start_up_watch_;  ///< This is the last member, so that it is joined first.
};

}  // namespace weft
