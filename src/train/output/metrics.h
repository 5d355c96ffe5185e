// What a run records about each step: metrics.jsonl, and the same curves for TensorBoard.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "train/output/event_file.h"

namespace weft {

inline constexpr const char* metrics_file_name = "metrics.jsonl";

/// One line of metrics.jsonl, which always has a "step". docs/running.md lists the fields.
using MetricsLine = nlohmann::ordered_json;

/// The numbers of a line that are points of curves.
Scalars scalars_of(const MetricsLine& line);

/// For one rank of a run.
class MetricsLog {
 public:
  /// `run_dir` exists. Lines after `steps_done`, and torn ones, are dropped in one rename, so each
  /// step stands once. If `steps_done` is above 0, the next line has "resumed": true.
  MetricsLog(const std::filesystem::path& run_dir, int64_t steps_done);

  /// Readers see the line when this returns.
  void append(MetricsLine line);
  /// Waits until the lines so far are on disk.
  void sync() { lines_.sync(); }

 private:
  File lines_;
  EventFile events_;
  bool resumed_;
};

}  // namespace weft
