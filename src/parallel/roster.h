#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft {

/// The heartbeat that each rank sends several times a second.
struct Pulse {
  int64_t progress = 0;    ///< Increases whenever the rank makes progress.
  std::string waiting_in;  ///< The operation that it is blocked in, or empty.
};

/// Formats a rank as "rank 3 on host n17".
std::string name_rank(int rank, const std::vector<std::string>& hosts);

/// Decides from the ranks' pulses whether a job is alive. Times are in seconds.
class Roster {
 public:
  explicit Roster(const std::vector<std::string>& hosts) : hosts_(hosts), ranks_(hosts.size()) {}

  void hear(int rank, const Pulse& pulse, double now);

  /// Names the ranks that have sent nothing for `patience`, and where the others wait.
  std::optional<std::string> silence(double now, double patience) const;
  /// Names the ranks that hold the job up, if some are waiting and none has made progress for
  /// `patience`.
  std::optional<std::string> standstill(double now, double patience) const;

 private:
  struct Entry {
    Pulse pulse;
    double heard = 0;
  };

  std::string name_ranks(const std::vector<int>& ranks) const;
  std::string describe_waits(const std::vector<int>& ranks) const;

  const std::vector<std::string>& hosts_;
  std::vector<Entry> ranks_;
  double last_progress_ = 0;
};

}  // namespace weft
