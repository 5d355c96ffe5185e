#include "kernels/host/worker.h"

namespace weft::host {
namespace {

constexpr std::chrono::milliseconds check_interval{20};

}  // namespace

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Worker::add(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    ++given_;
    if (error_) {
      ++finished_;
      return;
    }
    jobs_.push_back(std::move(job));
    if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  }
  changed_.notify_all();
}

int64_t Worker::given() const {
  const std::lock_guard lock(mutex_);
  return given_;
}

int64_t Worker::finished() const {
  const std::lock_guard lock(mutex_);
  return finished_;
}

void Worker::wait(int64_t count, const WaitCheck& check) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, check_interval, [&] { return finished_ >= count; })) {
    lock.unlock();
    if (check) check();
    lock.lock();
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

bool Worker::settle(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, patience, [&] { return finished_ == given_; })) return true;
  stopping_ = true;
  return false;
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    std::exception_ptr error;
    try {
      job();
    } catch (...) {
      error = std::current_exception();
    }
    job = nullptr;
    lock.lock();
    ++finished_;
    if (error) {
      error_ = error;
      jobs_.clear();
      finished_ = given_;
    }
    changed_.notify_all();
  }
}

}  // namespace weft::host
