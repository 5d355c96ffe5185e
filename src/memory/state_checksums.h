#pragma once

#include <optional>

#include "kernels/device.h"

namespace weft {

/// Detects a change in a rank's masters and moments that no update made. A pass over the state,
/// which is an update or a mere reading, sums the bits that it reads and those that it leaves. Each
/// pass must read what the one before has left.
class StateChecksums {
 public:
  explicit StateChecksums(Device& device);

  /// The sums for the shards that lie in `space`. See kernels/update.h.
  const Tensor& in(Space space) const { return space == Space::device ? on_device_ : on_host_; }

  void begin_pass();
  void end_pass();
  /// Waits for the last pass, and compares its sums. begin_pass() does this too.
  void settle();
  /// Call this when the state is replaced. The next pass then accepts whatever it reads.
  void forget();

  /// Whether any settled pass has found a change.
  bool found_damage() const { return found_damage_; }

 private:
  Device& device_;
  Buffer on_device_;
  Buffer downloaded_;
  Buffer on_host_;
  std::optional<Event> pending_;
  std::optional<uint32_t> expected_;
  bool found_damage_ = false;
};

}  // namespace weft
