// Token dispatch: how rows get to the experts of other ranks, and back. The all-to-alls run on the
// link stream, so they overlap whatever is computed between starting one and asking for its rows.
#pragma once

#include <vector>

#include "model/layers/sequence_parallel.h"
#include "model/moe/rounds.h"

namespace weft {

/// The all-to-alls of one MoE layer for one micro-batch. A rank sorts its choices into slots, as in
/// kernels/routing.h, and the slots travel in rounds. Every function that sends is collective.
class Dispatch {
 public:
  /// Collective. Starts to exchange the counts, and `room`, the rows that this rank's experts can
  /// keep for the backward pass.
  Dispatch(const ModelContext& context, const RoundLimits& limits, const Tensor& choices,
           int64_t room);

  /// The most rows that one rank's experts can get, if each rank has `rows` rows.
  static int64_t most_rows(const ModelContext& context, int64_t rows);

  const Tensor& slots() const { return slots_; }
  Arena& arena() const;

  /// Makes the host wait for the counts, but not for any work queued after them. The functions
  /// below need this to have been called once.
  void wait_for_counts();
  const std::vector<Round>& rounds() const { return rounds_; }
  ExpertRows expert_rows(int64_t round) const;

  /// Sends a round's slots, from the first rows of `sorted`, to every rank that has a shard of
  /// their experts. Since `ready`, a point on the compute stream, nothing may have written to
  /// `sorted` or been freed in `arena`. `sorted` must outlive the all-to-all.
  PendingRows send(int64_t round, const Tensor& sorted, const Event& ready) const;
  /// Like `send`, but only to the ranks that do not keep this round. Others receive no rows.
  PendingRows send_again(int64_t round, const Tensor& sorted) const;
  /// Whether any of this rank's slots go to a rank that does not keep them.
  bool sends_again() const;
  /// Returns a round's partial results to their owners' `returned`, which has one matrix of slots
  /// for each expert-tensor rank. It may be the buffer from which the slots were sent.
  PendingRows send_back(int64_t round, Buffer partial, const Tensor& returned) const;

  /// Tells the next GEMMs that an all-to-all of this many rows will run beside them, although it is
  /// queued only after them.
  void leave_room_for(int64_t rows) const;

 private:
  /// With `part_rows`, each expert-tensor rank has its own part of `rows`, of that size.
  std::vector<Message> messages(const std::vector<Round::Run>& runs, const Tensor& rows,
                                int64_t part_rows = 0) const;
  PendingRows send_runs(const Round& round, const Tensor& sorted, const Event& ready) const;

  const ModelContext& context_;
  RoundLimits limits_;
  Buffer slots_;
  Buffer offsets_;  ///< One row for each round that any routing could need.
  std::vector<Round> rounds_;

  // These exist until the counts have arrived.
  Buffer gathered_;
  Buffer pinned_;
  Event counted_;
};

}  // namespace weft
