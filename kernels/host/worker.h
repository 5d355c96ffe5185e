#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "kernels/runtime/backend.h"

namespace weft::host {

/// One thread that does jobs in order. Jobs are known by their count: job n is the n-th given.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  void add(std::function<void()> job);
  int64_t given() const;
  int64_t finished() const;

  /// Returns after job `count`, or throws what a job threw. The jobs between one that throws and
  /// the wait that reports it are dropped.
  void wait(int64_t count, const WaitCheck& check);

  /// Whether all jobs ended in time.
  bool settle(std::chrono::milliseconds patience);

 private:
  void run();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  int64_t given_ = 0;
  int64_t finished_ = 0;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::thread thread_;  ///< Started by the first job.
};

}  // namespace weft::host
