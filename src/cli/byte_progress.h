#pragma once

#include <chrono>

#include "base/counts.h"

namespace weft {

/// Shows the progress of tokenising on standard error, as one redrawn line on a terminal or as
/// occasional lines in a log.
class ByteProgress {
 public:
  explicit ByteProgress(int64_t total_bytes);
  ByteProgress(const ByteProgress&) = delete;
  ByteProgress& operator=(const ByteProgress&) = delete;
  ~ByteProgress() { clear(); }

  /// Records that `bytes` more have been read, and that there are now `tokens` in all.
  void advance(int64_t bytes, int64_t tokens);
  /// Erases the line if it is on a terminal.
  void clear();
  double seconds() const;

 private:
  int64_t total_;
  int64_t done_ = 0;
  bool terminal_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double shown_at_ = 0;
};

}  // namespace weft
