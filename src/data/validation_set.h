// The samples of data.valid, source after source, in order. A stream's short last sample is kept.
#pragma once

#include "data/batch_reader.h"

namespace weft {

class ValidationSet {
 public:
  /// Call prepare_data() first. Without data.valid the set is empty. `most_samples` limits it to a
  /// fixed subset that is spread over each source, and has at least one sample of each.
  explicit ValidationSet(DataOptions options, std::optional<int64_t> most_samples = {});
  ValidationSet(const ValidationSet&) = delete;  // Its sources refer to its options.

  int64_t count() const;
  bool packs() const { return reader_.packs(); }
  /// Returns this rank's part of the global batch that begins with sample `first`.
  Batch read(int64_t first, const BatchShare& share) const;
  /// Returns up to that many samples, in order.
  Batch read(int64_t first, int64_t samples) const {
    return read(first, {.global_batch = samples});
  }
  /// Identifies the scored samples by their content.
  std::string fingerprint() const;
  /// Lines for the log.
  std::vector<std::string> notes() const;

 private:
  const DataOptions options_;
  std::vector<Source> sources_;
  BatchReader reader_;
  std::vector<int64_t> scored_;  ///< How many samples of each source are scored.
  bool has_weights_ = false;
};

}  // namespace weft
