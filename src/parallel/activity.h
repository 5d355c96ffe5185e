#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <string>

#include "parallel/roster.h"

namespace weft {

/// Records what this rank's threads are doing, for the watchdog to report.
class Activity {
 public:
  /// Marks the calling thread as waiting for other ranks in `operation` during this object's
  /// lifetime.
  class Wait {
   public:
    Wait(Activity& activity, std::string operation);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// Polls `done`, sleeping longer as the wait goes on. Throws after abandon().
    void until(const std::function<bool()>& done) const;

   private:
    Activity& activity_;
    std::list<std::string>::iterator entry_;
  };

  /// During this object's lifetime, using CPU time counts as progress, however long other ranks
  /// wait. A rank that hangs on a file system uses none, so it still times out.
  class Work {
   public:
    explicit Work(Activity& activity) : activity_(activity) { ++activity_.works_; }
    Work(const Work&) = delete;
    Work& operator=(const Work&) = delete;
    ~Work() { --activity_.works_; }

   private:
    Activity& activity_;
  };

  /// Names the oldest collective that the device has not finished, or none if the name is empty. It
  /// stays until the next call or Wait, because the caller may next block inside the driver.
  void device_waits_in(const std::string& operation);
  void note_progress() { ++progress_; }

  /// Records that this rank is exiting with transfers unfinished. MPI must not be called again,
  /// because it might touch their buffers after they are freed.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

  /// Called by the watchdog's thread. Work counts as progress once per `cpu_seconds` of CPU time.
  Pulse pulse(double cpu_seconds);

 private:
  std::mutex mutex_;
  std::list<std::string> waits_;
  std::string device_wait_;
  bool device_wait_is_fresh_ = false;  ///< Whether it was set since the last pulse.
  double cpu_mark_ = 0;
  std::atomic<int64_t> progress_ = 0;
  std::atomic<int> works_ = 0;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace weft
