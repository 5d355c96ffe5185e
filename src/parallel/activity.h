#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <string>

#include "parallel/roster.h"

namespace weft {

/// What this rank is doing, as its threads tell the watchdog.
class Activity {
 public:
  /// While it lives, the calling thread waits for other ranks in `operation`.
  class Wait {
   public:
    Wait(Activity& activity, std::string operation);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

    /// Polls, and sleeps more the longer it takes. Throws once the activity is abandoned.
    void until(const std::function<bool()>& done) const;

   private:
    Activity& activity_;
    std::list<std::string>::iterator entry_;
  };

  /// While it lives, using the processor counts as progress, however long the others wait. A rank
  /// that hangs on a file system uses none.
  class Work {
   public:
    explicit Work(Activity& activity) : activity_(activity) { ++activity_.works_; }
    Work(const Work&) = delete;
    Work& operator=(const Work&) = delete;
    ~Work() { --activity_.works_; }

   private:
    Activity& activity_;
  };

  /// The oldest collective that the device has yet to finish, or nothing. It stands until the next
  /// call or Wait, since the caller may next block inside the driver, where it cannot tell anyone.
  void device_waits_in(const std::string& operation);
  void note_progress() { ++progress_; }

  /// This rank is leaving with transfers unfinished. MPI must not run again, since it might touch
  /// their memory after it is freed.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

  /// For the watchdog's thread. Work makes progress each time it has used `cpu_seconds`.
  Pulse pulse(double cpu_seconds);

 private:
  std::mutex mutex_;
  std::list<std::string> waits_;
  std::string device_wait_;
  bool device_wait_is_fresh_ = false;  ///< Told since the last pulse.
  double cpu_mark_ = 0;
  std::atomic<int64_t> progress_ = 0;
  std::atomic<int> works_ = 0;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace weft
