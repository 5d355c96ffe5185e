#pragma once

#include <cstdint>

namespace weft {

/// The deck's checkpoint.* keys.
struct CheckpointOptions {
  /// checkpoint.every: one of the two is positive, or neither for `off`.
  int64_t every_steps = 0;
  double every_seconds = 30 * 60;
  int64_t keep = 3;        ///< How many of the newest stay; at least 1.
  int64_t keep_every = 0;  ///< Multiples of this step stay for good; 0 is none.
  int64_t shard_bytes = int64_t{32} << 30;
  bool async = true;
  /// Where `keep` came from, by which a resume tells a lowered key from a forgotten flag.
  int64_t keep_in_deck = 0;  ///< 0 if the deck file has none.
  bool keep_is_overridden = false;

  static constexpr int64_t least_shard_bytes = 4096;

  bool off() const { return every_steps <= 0 && every_seconds <= 0; }
  bool is_milestone(int64_t step) const { return keep_every > 0 && step % keep_every == 0; }
};

}  // namespace weft
