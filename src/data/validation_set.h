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

  const std::vector<Source>& sources() const { return sources_; }
  /// The number of samples that are scored, in all sources or in one.
  int64_t count() const;
  int64_t count(size_t source) const { return scored_[source]; }
  bool packs() const { return reader_.packs(); }

  /// Reads as many of a source's scored samples, from `first` on, as one pass of all ranks holds.
  /// Returns this rank's part, and the number in all parts.
  std::pair<Batch, int64_t> read(size_t source, int64_t first, const BatchShare& share) const;
  /// Returns up to that many samples, in order and unpacked, counting through all sources.
  Batch read(int64_t first, int64_t samples) const;
  /// Returns up to that many items of a multiple-choice source.
  std::vector<Choices> read_choices(size_t source, int64_t first, int64_t items) const;
  /// Identifies the scored samples by their content.
  std::string fingerprint() const;
  /// Lines for the log.
  std::vector<std::string> notes() const;

 private:
  SampleAddress address_of(size_t source, int64_t n) const;

  const DataOptions options_;
  std::vector<Source> sources_;
  BatchReader reader_;
  std::vector<int64_t> scored_;  ///< How many samples of each source are scored.
  bool has_weights_ = false;
};

}  // namespace weft
