// Reads a run's metrics.jsonl and downsamples it for drawing, so that a million steps take no more
// room than a thousand.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft {

class Curve {
 public:
  /// A bin summarises consecutive values. It keeps their extremes, so that a one-step spike shows.
  struct Bin {
    int64_t count = 0;
    double step = 0;  ///< This and the next two are means.
    double tokens = 0;
    double value = 0;
    double least = 0;
    double most = 0;
  };

  static constexpr size_t most_bins = 2048;

  /// `capacity` is the most bins, and is even.
  explicit Curve(size_t capacity = most_bins) : capacity_(capacity) {}

  void add(double step, double tokens, double value);
  const std::vector<Bin>& bins() const { return bins_; }
  double last_value() const { return last_value_; }

 private:
  size_t capacity_;
  std::vector<Bin> bins_;
  int64_t bin_size_ = 1;
  double last_value_ = 0;
};

struct RunHistory {
  std::map<std::string, Curve> curves;  ///< The key is the field's name.
  /// For each metric by layer, the curves of the embedding, of each block and of the head.
  std::map<std::string, std::vector<Curve>> layers;
  std::vector<int64_t> restarts;  ///< The first step after each restart.
  int64_t last_step = 0;
  int64_t damaged_lines = 0;
};

/// The run may still be going, so a last line that is cut off does not count as damaged.
RunHistory read_history(const std::filesystem::path& run_dir);

}  // namespace weft
