#pragma once

#include <chrono>
#include <cstdio>
#include <string>
#include <string_view>

#include "train/output/metrics.h"

namespace weft {

/// Returns text such as "  valid loss 2.1034  accuracy 0.8120", or nothing for a line without a
/// validation.
std::string describe_validation(const MetricsLine& line);

/// Shows the loss, speed and time left, as a bar on a terminal or as occasional lines in a log.
class Progress {
 public:
  /// Covers the steps after `steps_done`, up to `last_step`. Ranks that print nothing pass a null
  /// `out`.
  Progress(int64_t steps_done, int64_t last_step, std::FILE* out = stdout);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Ends the bar's line.
  ~Progress();

  /// The first and the last step, and any with a validation loss, are always shown.
  void step(const MetricsLine& line);
  /// Prints a permanent line above the bar.
  void note(std::string_view text);

 private:
  using Clock = std::chrono::steady_clock;

  std::string figures(const MetricsLine& line) const;
  void draw_bar(int64_t step, const std::string& figures);

  std::FILE* out_;
  bool terminal_;
  int64_t first_step_;
  int64_t last_step_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point first_step_end_ = start_;
  Clock::time_point last_shown_ = start_;
  std::string bar_;  ///< What the terminal's last line shows.
};

}  // namespace weft
