// The margins of preference pairs, as kernels/preference.h defines them.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "data/batch.h"
#include "model/heads/preference_objective.h"

namespace weft {

/// Identifies a pair by its tokens and labels, so that neither its file, its place in the order nor
/// the layout matters.
int64_t pair_key(const Batch& batch, int64_t sample);

/// The reference model's margins by pair_key(). An engine takes 0 for a pair that is missing,
/// unless the table is complete.
struct ReferenceMargins {
  std::unordered_map<int64_t, float> by_key;
  bool is_complete = false;
};

/// Takes a step's reference margins to the device, and the model's own margins back.
class PairMargins {
 public:
  PairMargins(Stream& compute, float beta, int64_t most_pairs);

  ReferenceMargins& references() { return references_; }

  /// Gives the micro-batches their margins and their objective.
  void upload(const Batch& batch, std::span<MicroBatch> micro_batches);
  void start_download();
  /// Call this after the stream has been synchronised. Only the last stage has the margins.
  std::vector<float> downloaded() const;

 private:
  Stream& compute_;
  PreferenceObjective objective_;
  ReferenceMargins references_;
  Buffer margins_;  ///< The first row is the reference's, and the second the model's.
  Buffer staged_;
  int64_t pairs_ = 0;
};

}  // namespace weft
