// When to save and stop before the run is done: on a signal, or in time for a limit.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "parallel/world.h"

namespace weft {

/// From here on, the signals that ask for a stop only set a flag. Call it before MPI starts, since
/// an early one would otherwise kill the rank. Stopping calls it too.
void catch_stop_signals();

/// Seconds until Slurm ends this job, if this is a Slurm job with a time limit. It may ask the
/// controller, so call it on one rank.
std::optional<double> slurm_seconds_left();

/// Ordered so that the maximum over ranks is the reason to give.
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

/// As "SIGUSR1 arrived" or "run.time-limit is near".
std::string describe(StopReason reason);

/// One rank's view. The caller takes the maximum of reason() over the ranks, at a point that all
/// of them reach: after each step and between validation batches.
class Stopping {
 public:
  using Clock = std::chrono::steady_clock;

  struct Limits {
    /// run.time-limit in seconds, counted from `start`.
    std::optional<double> time_limit;
    /// From slurm_seconds_left(), counted from now. One rank that knows it is enough.
    std::optional<double> slurm_left;
    Clock::time_point start = Clock::now();
  };

  explicit Stopping(const Limits& limits);

  /// Until end_start_up(), a thread ends the job if a stop has gone unheeded for a few seconds.
  /// Start-up has no work to save, and leaves its files whole wherever it is cut short.
  void watch_start_up(World& world);
  void end_start_up() { start_up_watch_ = {}; }

  /// The length of a step, or of whatever else lies between two calls of reason().
  void record_step(double seconds);
  /// From the start of a save until it is published, also if that was in the background.
  void record_save(double seconds);
  /// Until a save has been measured, its length is guessed from the size of a checkpoint.
  void expect_save_of(int64_t bytes);

  /// Not `none` once a signal has come, or another step and a save might not end in time.
  StopReason reason(Clock::time_point now = Clock::now()) const;

 private:
  struct Deadline {
    Clock::time_point end;
    double length = 0;  ///< Seconds from the start.
  };

  bool near(const std::optional<Deadline>& deadline, Clock::time_point now) const;

  std::optional<Deadline> time_limit_;
  std::optional<Deadline> slurm_end_;
  double step_seconds_ = 0;
  double guessed_save_seconds_ = 0;
  std::optional<double> save_seconds_;
  std::jthread start_up_watch_;  ///< It is last, so that it is joined first.
};

}  // namespace weft
