#pragma once

#include <mpi.h>

#include <thread>

#include "parallel/activity.h"

namespace weft {

/// The Watchdog needs MPI, so this covers the time before it starts. Unless the returned thread is
/// destroyed within WEFT_LAUNCH_TIMEOUT seconds, it ends the process with ExitCode::lost.
std::jthread watch_launch();

/// A thread on each rank sends pulses to rank 0, which ends the job when a rank falls silent or no
/// rank makes progress. The other ranks watch rank 0 by checking that it receives their pulses. As
/// a thread, the watchdog can also end blocking calls, such as NCCL's set-up and HDF5's
/// collectives.
class Watchdog {
 public:
  /// Collective. `hosts` has every rank's host name. A job of one rank starts no thread.
  Watchdog(Activity& activity, MPI_Comm world, const std::vector<std::string>& hosts);

  void set_timeout(double seconds) { timeout_ = seconds; }
  double timeout() const { return timeout_; }

  /// Ends all ranks with the error's code. Rank 0 prints the first error that it hears of, so that
  /// a thousand ranks with one fault give one message.
  [[noreturn]] void end_job(const Error& error);

  /// Collective. Stops watching and receives the last pulses, so that MPI can be finalised.
  void finish();

 private:
  void run(const std::stop_token& stop);
  void judge_all();
  void watch_rank_zero();
  void receive_messages();
  double pulse_interval() const;
  double patience(double fraction_of_timeout) const;
  [[noreturn]] void print_and_abort(const Error& error);

  Activity& activity_;
  const std::vector<std::string>& hosts_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::atomic<double> timeout_ = 600;

  /// The seconds for which this thread has run. They do not advance while the job is suspended.
  double now_ = 0;
  Roster roster_;
  std::optional<Error> reported_;
  double reported_at_ = 0;
  std::string sent_pulse_;
  MPI_Request sending_ = MPI_REQUEST_NULL;
  double sent_at_ = 0;

  std::mutex speaking_;
  std::jthread thread_;
};

}  // namespace weft
