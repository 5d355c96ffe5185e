#include "parallel/activity.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>
#include <utility>

namespace weft {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

double read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

double cpu_seconds_of_other_threads() {
  return read_clock(CLOCK_PROCESS_CPUTIME_ID) - read_clock(CLOCK_THREAD_CPUTIME_ID);
}

}  // namespace

Activity::Wait::Wait(Activity& activity, std::string operation) : activity_(activity) {
  const std::lock_guard lock(activity_.mutex_);
  entry_ = activity_.waits_.insert(activity_.waits_.end(), std::move(operation));
  activity_.device_wait_.clear();
  activity_.note_progress();
}

Activity::Wait::~Wait() {
  const std::lock_guard lock(activity_.mutex_);
  activity_.waits_.erase(entry_);
  activity_.note_progress();
}

void Activity::Wait::until(const std::function<bool()>& done) const {
  const Clock::time_point start = Clock::now();
  while (true) {
    if (activity_.abandoned()) report_lost("gave up waiting in {}", *entry_);
    if (done()) return;
    // Sleeping for a small fraction of the time waited so far lengthens a wait by a few per cent at
    // most.
    const Clock::duration nap = std::min<Clock::duration>((Clock::now() - start) / 32, 1ms);
    nap < 10us ? std::this_thread::yield() : std::this_thread::sleep_for(nap);
  }
}

void Activity::device_waits_in(const std::string& operation) {
  const std::lock_guard lock(mutex_);
  device_wait_ = operation;
  device_wait_is_fresh_ = true;
}

Pulse Activity::pulse(double cpu_seconds) {
  const double used = cpu_seconds_of_other_threads();
  const std::lock_guard lock(mutex_);
  // A rank that is blocked on its device keeps renewing device_wait_. A rank that is busy with Work
  // may simply not have polled since, so its old entry is dropped.
  if (!std::exchange(device_wait_is_fresh_, false) && works_ > 0) device_wait_.clear();
  const std::string& waiting_in = waits_.empty() ? device_wait_ : waits_.front();
  if (works_ == 0 || !waiting_in.empty()) {
    cpu_mark_ = used;
  } else if (used - cpu_mark_ >= cpu_seconds) {
    cpu_mark_ = used;
    note_progress();
  }
  return {progress_, waiting_in};
}

}  // namespace weft
