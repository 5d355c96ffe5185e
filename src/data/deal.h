// Deals a step's samples to data-parallel ranks and their micro-batches. Every rank works out the
// same deal from the samples' lengths, without communicating.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/counts.h"

namespace weft {

/// What one pack can hold. A pack is a micro-batch whose samples are laid end to end.
struct PackLimits {
  int64_t tokens = 0;  ///< The capacity. With 0, samples are never packed.
  int64_t samples = 0;
  int64_t unit = 1;  ///< Every pack's length is a multiple of this.

  /// Returns the length of a pack that holds `used` tokens. There are only 16 lengths between one
  /// power of two and the next, because each new shape of a GEMM has to be tuned.
  int64_t trimmed(int64_t used) const;

  bool operator==(const PackLimits&) const = default;
};

/// One data-parallel rank's place in a step. By default it reads all samples, in order.
struct BatchShare {
  int64_t global_batch = 1;  ///< The most samples that a step has.
  int rank = 0;
  int ranks = 1;
  int64_t micro_batch = 1;  ///< The number of full-length samples that a micro-batch holds.
  /// A step with fewer than the most micro-batches runs a multiple of this many. That keeps a
  /// pipeline busy, and never puts more micro-batches in flight than the dry run had.
  int64_t round = 1;
  PackLimits pack;

  int64_t most_micro_batches() const { return divide_up(global_batch, ranks * micro_batch); }
  bool operator==(const BatchShare&) const = default;
};

/// One rank's samples. All ranks have equally many micro-batches of one shape, which may be empty.
struct Deal {
  std::vector<int64_t> samples;    ///< The index of each in the step.
  std::vector<int64_t> starts{0};  ///< Micro-batch m has the samples [starts[m], starts[m + 1]).
  int64_t pack_length = 0;         ///< 0 if each sample is padded to the full length instead.

  int64_t micro_batches() const { return std::ssize(starts) - 1; }
};

/// Gives each rank a nearly equal range of `count` samples.
Deal deal_in_order(int64_t count, const BatchShare& share);

/// Spreads the samples evenly over as few packs as hold them, and trims the packs to the fullest.
Deal deal_packs(std::span<const int64_t> lengths, const BatchShare& share);

/// Returns the lengths of the first of `count` samples, about as many as the most micro-batches
/// hold when they are packed. That may be more than the global batch, and deal_packs() takes them
/// all.
std::vector<int64_t> lengths_that_fit(int64_t count,
                                      const std::function<int64_t(int64_t)>& length_of,
                                      const BatchShare& share);

/// Splits `count` items into `parts` nearly equal ranges, and returns where the nth begins.
int64_t start_of_part(int64_t n, int64_t parts, int64_t count);

}  // namespace weft
