// What a run records about each step: metrics.jsonl, and the same curves for TensorBoard.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "base/counts.h"

namespace weft {

inline constexpr const char* metrics_file_name = "metrics.jsonl";

/// A field without a value is left out of the line. A value that is not finite becomes null.
struct StepMetrics {
  int64_t step = 0;      ///< From 1.
  double loss = 0;       ///< Mean per labelled token, before the update.
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  int64_t tokens = 0;  ///< So far.
  double tokens_per_s = 0;
  double tflops = 0;         ///< Per rank.
  int64_t device_bytes = 0;  ///< Peak, on the heaviest rank.
  int64_t host_bytes = 0;
  std::optional<double> mfu;
  std::optional<double> balance_loss;
  std::optional<double> expert_load_max;
  std::optional<double> loss_scale;
  std::optional<bool> skipped;
  std::optional<double> valid_loss;
  std::optional<double> valid_accuracy;
  std::optional<double> checkpoint_stall_s;
};

/// A step with nothing to score is skipped, and its line has zeros that no curve should show.
inline bool is_placeholder(std::string_view field, double value, bool skipped) {
  return skipped && value == 0 && (field == "loss" || field == "grad_norm");
}

/// For one rank of a run.
class MetricsLog {
 public:
  /// `run_dir` exists. Lines after `steps_done`, and torn ones, are dropped in one rename, so each
  /// step stands once. If `steps_done` is above 0, the next line has "resumed": true.
  MetricsLog(const std::filesystem::path& run_dir, int64_t steps_done);
  MetricsLog(const MetricsLog&) = delete;
  MetricsLog& operator=(const MetricsLog&) = delete;
  ~MetricsLog();

  /// Readers see the line when this returns.
  void append(const StepMetrics& metrics);
  /// Waits until the lines so far are on disk.
  void sync();

 private:
  struct Files;
  std::unique_ptr<Files> files_;
  bool resumed_;
};

}  // namespace weft
