// Token dispatch: how rows get to their experts and back. The all-to-alls run on the link stream,
// so they overlap whatever is computed between starting one and asking for its rows.
#pragma once

#include <vector>

#include "kernels/routing.h"
#include "model/layers/sequence_parallel.h"

namespace weft {

/// The all-to-all plan of one MoE layer for one micro-batch. A rank sorts its choices into slots,
/// as in routing.h. Its experts get their rows in the order of expert, then sender, then slot.
class Dispatch {
 public:
  /// Collective. The host waits for the device, unless all experts are on this rank.
  Dispatch(const ModelContext& context, const Tensor& choices);

  bool communicates() const { return context_.dispatch_ranks.size() > 1; }

  // These are for the rank that owns the rows.
  const Tensor& slots() const { return slots_; }
  /// Permutes this rank's own rows into slots and sends them to their experts.
  PendingRows send_rows(const Tensor& own) const;
  /// Sends each slot, from the first rows of `sorted`, to every rank that has a shard of its
  /// expert.
  PendingRows send(Buffer sorted) const;
  /// Describes what `send_back` delivered, for kernels::combine.
  kernels::ExpertResults results(const Tensor& returned, const Tensor& gates = {}) const;

  // These are for the rank that holds the experts.
  ExpertRows expert_rows() const { return {offsets_, &arena(), expert_rows_}; }
  /// Allocates a buffer with at least as many rows as this rank's experts receive.
  Buffer allocate(int64_t cols) const;
  /// Returns partial results to the rows' owners. Each receives one matrix of slots from each
  /// expert-tensor rank.
  PendingRows send_back(Buffer partial) const;

 private:
  /// Rows that go to or come from one member of the group.
  struct Run {
    int peer = 0;
    int64_t first = 0;
    int64_t count = 0;
  };

  Arena& arena() const;
  void gather_offsets(const Tensor& staged) const;
  void list_runs(const Tensor& all_offsets, const Tensor& expert_offsets);
  /// With `part_rows`, each expert-tensor rank has its own part of `rows`, of that size.
  std::vector<Message> messages(const std::vector<Run>& runs, const Tensor& rows,
                                int64_t part_rows = 0) const;

  const ModelContext& context_;
  int64_t local_experts_;
  Buffer slots_;
  Buffer offsets_;
  int64_t expert_rows_;
  std::vector<Run> slot_runs_;
  std::vector<Run> expert_runs_;
};

}  // namespace weft
