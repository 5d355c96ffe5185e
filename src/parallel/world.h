#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/counts.h"
#include "base/error.h"

namespace weft {

class Activity;

/// An error that all ranks throw together, so that one rank prints it and all exit with its code.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// The MPI session and the host-side collectives, for the main thread only. A process creates
/// exactly one, and without a launcher it is a job of one rank. All ranks must make the collective
/// calls in the same order. If a rank never arrives, the watchdog names it and ends the job with
/// ExitCode::lost.
class World {
 public:
  /// Refuses to be one of several copies of a one-rank job.
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  int rank() const;
  int size() const;
  /// The rank and size among the ranks that share this rank's memory.
  int node_rank() const;
  int node_size() const;
  /// Names a rank's node by the lowest rank on it.
  int node_of(int rank) const;
  const std::string& host() const { return host_of(rank()); }
  const std::string& host_of(int rank) const;

  /// Sets the longest wait for another rank, by default 10 minutes. Call it on every rank.
  void set_timeout(std::chrono::duration<double> timeout);

  void barrier();
  /// Returns `root`'s text.
  std::string broadcast(std::string text, int root = 0);
  /// Returns every rank's text, by rank, on every rank.
  std::vector<std::string> gather(std::string_view text);

  /// These reduce element by element, in place. All ranks get bit-identical results.
  void sum(std::span<int64_t> values);
  void sum(std::span<double> values);
  void max(std::span<int64_t> values);
  void max(std::span<double> values);
  void min(std::span<int64_t> values);
  /// Whether `flag` is set on any rank.
  bool any(bool flag);

  /// Transfer host memory of any size, which both sides must know. A send blocks until it is
  /// received.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);

  /// Runs `work`; if it throws on any rank, all throw the lowest such rank's error as an
  /// AgreedError, which names the rank and its host unless all failed. The timeout does not run
  /// while a rank is busy in `work`, so tokenising, loading and saving belong here. If `work`
  /// communicates, an error may leave the others waiting in it, and then becomes an abort().
  void agree(const std::function<void()>& work);

  /// Prints an error that only this rank knows of, and ends all ranks with its code.
  [[noreturn]] void abort(const Error& error);

  /// The networks use this to tell the watchdog what this rank is waiting for.
  Activity& activity();

  struct State;
  State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

/// Converts the std::exception being handled into an Error, whose exit code ranks can share.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ExitCode::failed, "out of host memory. Ask the scheduler for more."};
  } catch (const std::exception& error) {
    return {ExitCode::failed, error.what()};
  }
}

}  // namespace weft
