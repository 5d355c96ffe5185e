#pragma once

#include <cstdint>

namespace weft {

/// The deck's checkpoint.* keys.
struct CheckpointOptions {
  /// checkpoint.every sets one of these two to a positive value, or neither if it is `off`.
  int64_t every_steps = 0;
  double every_seconds = 30 * 60;
  int64_t keep = 3;        ///< The number of newest checkpoints to keep, at least 1.
  int64_t keep_every = 0;  ///< Multiples of this step are never pruned. 0 turns it off.
  int64_t shard_bytes = int64_t{32} << 30;
  bool async = true;
  /// These two say where `keep` came from, so that a resume can tell a lowered key from a
  /// forgotten flag.
  int64_t keep_in_deck = 0;  ///< 0 if the deck file has none.
  bool keep_is_overridden = false;

  static constexpr int64_t least_shard_bytes = 4096;

  bool off() const { return every_steps <= 0 && every_seconds <= 0; }
  bool is_milestone(int64_t step) const { return keep_every > 0 && step % keep_every == 0; }
};

}  // namespace weft
