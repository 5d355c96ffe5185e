// All of data.valid, source after source, in order. A stream's short last sample is kept.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/batch.h"
#include "data/options.h"

namespace weft {

class ValidationSet {
 public:
  /// Follows prepare_data(). Without data.valid the set is empty.
  explicit ValidationSet(const DataOptions& options);
  ~ValidationSet();

  int64_t count() const;
  /// Samples past count() are all padding.
  Batch read(int64_t first, int64_t samples) const;
  /// Lines for the log.
  std::vector<std::string> notes() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weft
