#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "kernels/runtime/backend.h"

namespace weft::host {

/// A thread that runs jobs in submission order. Jobs are numbered from 1 in that order.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  void add(std::function<void()> job);
  int64_t given() const;
  int64_t finished() const;

  /// Blocks until job `count` has finished, and rethrows any exception from a job. Once a job
  /// throws, later jobs are dropped until a wait has reported the error.
  void wait(int64_t count, const WaitCheck& check);

  /// Waits up to `patience` for all jobs, and returns whether they finished. If they did not, the
  /// worker starts no further job.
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
