// Times the compute stream from the inside, without making the host wait.
#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <vector>

#include "kernels/device.h"

namespace weft {

/// What a stream other than the compute stream was last given to do.
struct Errand {
  Stream::Role role = Stream::Role::compute;
  const void* source = nullptr;  ///< This and `detail` are what name_errand() was given, if any.
  int detail = 0;
  std::string_view region;  ///< The innermost Region at that time.
};

/// A time for which the compute stream stood still, waiting for another stream.
struct Stall {
  Errand errand;
  double seconds = 0;
};

/// An outermost Region, or the time between two.
struct Lap {
  std::string_view region;  ///< Empty between two.
  double seconds = 0;
  std::vector<Stall> stalls;
};

/// Times a real device for as long as it lives. A device has at most one, which must be made
/// outside any Region. It misses waits for events that were recorded before it was made.
class LapClock {
 public:
  explicit LapClock(Device& device);
  LapClock(const LapClock&) = delete;
  LapClock& operator=(const LapClock&) = delete;
  ~LapClock();

  /// Waits for the compute stream, and returns the laps since the last call.
  std::vector<Lap> take();

  // The device's streams and regions call these.
  void open_region(std::string_view name);
  void close_region();
  void name_errand(Stream::Role role, const void* source, int detail);
  void note_record(Stream::Role role, const Event& event);
  /// Makes the compute stream wait for `event`.
  void wait(const Event& event);

 private:
  struct TimedWait {
    std::vector<Stall>* stalls = nullptr;
    Errand errand;
    Event start;
    Event stop;
  };

  struct OpenLap {
    std::string_view region;
    Event start;
    std::vector<Stall> stalls;
  };

  Event now();
  void read_finished_waits();

  Device& device_;
  std::vector<std::string_view> regions_;
  std::map<Stream::Role, Errand> errands_;
  std::map<const void*, Errand> errands_by_event_;
  std::deque<OpenLap> laps_;
  /// These are read as soon as they finish, so that a long step needs few events.
  std::deque<TimedWait> waits_;
};

/// Says what the work that was just queued on `stream` is for, if the device has a LapClock.
void name_errand(Stream& stream, const void* source, int detail);

}  // namespace weft
