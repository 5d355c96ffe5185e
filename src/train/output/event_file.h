#pragma once

#include <span>
#include <string>

#include "base/counts.h"
#include "io/file.h"

namespace weft {

/// A TensorBoard event file of scalars. Each start of a run writes a new one.
class EventFile {
 public:
  struct Scalar {
    std::string tag;
    float value = 0;
  };

  /// TensorBoard forgets what older files in `folder` hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void append(int64_t step, std::span<const Scalar> scalars);

 private:
  void write_event(int64_t step, std::string_view content);

  File file_;
};

}  // namespace weft
