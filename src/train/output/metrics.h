// What a run records about each step: metrics.jsonl, and the same curves for TensorBoard.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "train/output/event_file.h"

namespace weft {

inline constexpr const char* metrics_file_name = "metrics.jsonl";
/// The lines that a start takes out of metrics.jsonl are added to this file.
inline constexpr const char* dropped_metrics_file_name = "metrics-dropped.jsonl";

/// One line of metrics.jsonl, which always has a "step". docs/running.md lists the fields.
using MetricsLine = nlohmann::ordered_json;

/// A validation source's metric is plotted as valid/METRIC/SOURCE.
inline constexpr const char* source_scalar_prefix = "valid/";

/// Returns the fields of a line that are plotted as curves.
Scalars scalars_of(const MetricsLine& line);

/// Visits each line of the run's metrics.jsonl, including its line break. The sound lines are the
/// longest subsequence with increasing steps, so one wrong line never invalidates another. The
/// other lines are visited with a `step` of 0.
void read_metrics(const std::filesystem::path& run_dir,
                  const std::function<void(std::string_view text, int64_t step)>& visit);

/// Writes a run's metrics. Only one rank has one.
class MetricsLog {
 public:
  /// `run_dir` must exist. Damaged lines and those after `steps_done` are moved to the file of
  /// dropped lines, so that each step appears once. If `last_line` is given, it becomes the line of
  /// `steps_done`.
  MetricsLog(const std::filesystem::path& run_dir, int64_t steps_done,
             const MetricsLine& last_line = {});

  /// Readers see the line when this returns.
  void append(const MetricsLine& line);
  /// Waits until the lines so far are on disk.
  void sync();

 private:
  File lines_;
  EventFile events_;
};

}  // namespace weft
