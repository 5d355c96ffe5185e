// Reads one rank's part of a step, for training and validation alike.
#pragma once

#include <optional>
#include <span>

#include "data/source.h"

namespace weft {

/// The arguments of Source::read() for one sample of a step.
struct SampleAddress {
  const Source* source = nullptr;
  int64_t sample = 0;
  int64_t mask_number = 0;
};

class BatchReader {
 public:
  BatchReader() = default;
  /// Keeps a reference to `options`.
  BatchReader(const DataOptions& options, std::span<const Source> sources, TextCache& cache);

  /// Whether these sources' samples are packed. Streams are not, unless they have document masks.
  bool packs() const { return packs_; }

  /// Reads this rank's samples, and only the lengths of the others.
  Batch read(std::span<const SampleAddress> step, const BatchShare& share) const;

 private:
  void break_after_documents(Batch& batch, int64_t row) const;

  const DataOptions* options_ = nullptr;
  bool packs_ = false;
  std::optional<int32_t> end_token_;  ///< Set if streams have document masks.
};

}  // namespace weft
