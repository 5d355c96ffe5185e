#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft {

/// What a rank says of itself, several times a second.
struct Pulse {
  int64_t progress = 0;    ///< Grows while the rank gets something done.
  std::string waiting_in;  ///< The operation, or empty.
};

/// "rank 3 on host n17".
std::string name_rank(int rank, const std::vector<std::string>& hosts);

/// Judges from the ranks' pulses whether a job is alive. Times are in seconds.
class Roster {
 public:
  explicit Roster(const std::vector<std::string>& hosts) : hosts_(hosts), ranks_(hosts.size()) {}

  void hear(int rank, const Pulse& pulse, double now);

  /// Names the ranks that have sent nothing for `patience`, and where the others wait.
  std::optional<std::string> silence(double now, double patience) const;
  /// Names who holds the job up, if ranks are waiting and none has got anything done for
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
