#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/counts.h"

namespace weft {

class Activity;

/// Every rank throws this one together, so one rank prints it and all exit with its code.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// The MPI session and the control plane, for the main thread. A process makes one, once; without
/// a launcher it is a job of one rank. Every rank makes the collective calls in the same order.
/// No call waits for ever: a watchdog ends the job with ExitCode::lost and names who is missing.
class World {
 public:
  /// Refuses to be one of several copies of a one-rank job.
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  int rank() const;
  int size() const;
  /// Among the ranks that share this rank's memory.
  int node_rank() const;
  int node_size() const;
  const std::string& host() const { return host_of(rank()); }
  const std::string& host_of(int rank) const;

  /// The longest wait for another rank; 10 minutes until it is set. Call it on every rank.
  void set_timeout(std::chrono::duration<double> timeout);

  void barrier();
  /// Returns `root`'s text.
  std::string broadcast(std::string text, int root = 0);
  /// Returns every rank's text, by rank, on every rank.
  std::vector<std::string> gather(std::string_view text);

  /// Element by element and in place. All ranks get the same bits.
  void sum(std::span<int64_t> values);
  void sum(std::span<double> values);
  void max(std::span<int64_t> values);
  void max(std::span<double> values);
  void min(std::span<int64_t> values);
  /// Whether `flag` is set on any rank.
  bool any(bool flag);

  /// Host memory of any size, which both sides know. A send ends only when it is received.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);

  /// Runs `work`; if it throws on any rank, all throw the lowest such rank's error as an
  /// AgreedError, which names the rank and its host unless all failed. The timeout does not run
  /// while a rank is busy in `work`, so tokenising, loading and saving belong here. If `work`
  /// communicates, an error may leave the others waiting in it, and then becomes an abort().
  void agree(const std::function<void()>& work);

  /// For an error that only this rank knows of: prints it and ends all ranks with its code.
  [[noreturn]] void abort(const Error& error);

  /// Where the networks tell the watchdog what this rank waits for.
  Activity& activity();

  struct State;
  State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace weft
