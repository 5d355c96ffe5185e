#pragma once

#include <chrono>

#include "base/counts.h"

namespace weft {

/// How far tokenising has come, on standard error: one line that is redrawn on a terminal, and a
/// line now and then in a log.
class ByteProgress {
 public:
  explicit ByteProgress(int64_t total_bytes);
  ByteProgress(const ByteProgress&) = delete;
  ByteProgress& operator=(const ByteProgress&) = delete;
  ~ByteProgress() { clear(); }

  /// `bytes` more have been read, and there are `tokens` in all.
  void advance(int64_t bytes, int64_t tokens);
  /// Takes the line off a terminal.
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
