#pragma once

#include "kernels/device.h"

namespace weft {

/// While this lives, the device runs deterministic, untuned kernels, whatever its options say. On a
/// GPU, attention's backward pass then needs more memory.
class DeterministicScope {
 public:
  explicit DeterministicScope(Device& device);
  DeterministicScope(const DeterministicScope&) = delete;
  DeterministicScope& operator=(const DeterministicScope&) = delete;
  ~DeterministicScope();

 private:
  Device& device_;
  bool was_deterministic_;
};

}  // namespace weft
