#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/counts.h"
#include "io/file.h"

namespace weft {

using Scalars = std::vector<std::pair<std::string, double>>;

/// A TensorBoard event file of scalars. Each start of a run writes a new one.
class EventFile {
 public:
  /// Creates a file in `folder`. It tells TensorBoard to discard the events of older files from
  /// `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void append(int64_t step, const Scalars& scalars);
  void sync() { file_.sync(); }

 private:
  void write_event(int64_t step, std::string_view content);

  File file_;
};

}  // namespace weft
