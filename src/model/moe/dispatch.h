// How rows get to their experts and back. The exchanges run on the link stream, so whatever is
// computed between starting one and asking for its rows overlaps it.
#pragma once

#include <vector>

#include "kernels/routing.h"
#include "model/context.h"

namespace weft {

/// The rows of an all-to-all that may still be running.
class DispatchBuffer {
 public:
  DispatchBuffer() = default;
  explicit DispatchBuffer(Buffer here) : received_(std::move(here)) {}
  DispatchBuffer(Stream& compute, Buffer sent, Buffer received, Event done);

  const Tensor& rows();
  Buffer take();

 private:
  Stream* compute_ = nullptr;
  Buffer sent_;
  Buffer received_;
  Event done_;
};

/// The all-to-all plan of one MoE layer for one micro-batch. A rank sorts its choices into slots,
/// as in routing.h. Its experts get their rows in the order of expert, then sender, then slot.
class Dispatch {
 public:
  /// Collective. Waits for the device, unless the experts are all on this rank.
  Dispatch(const ModelContext& context, const Tensor& choices);

  bool communicates() const { return context_.dispatch_ranks.size() > 1; }

  // On the side of the rows' owner.
  const Tensor& slots() const { return slots_; }
  /// Sorts own rows into slots and sends them.
  DispatchBuffer send_rows(const Tensor& own) const;
  /// Sends each slot, of the first rows of `sorted`, to every rank that has a slice of its expert.
  DispatchBuffer send(Buffer sorted) const;
  /// What `send_back` delivered.
  kernels::ExpertResults results(const Tensor& returned, const Tensor& gates = {}) const;

  // On the side of the experts.
  ExpertRows expert_rows() const { return {offsets_, &arena(), expert_rows_}; }
  /// Room for the experts' rows, and maybe more.
  Buffer allocate(int64_t cols) const;
  /// Delivers a matrix of slots from each expert-tensor rank, one after another.
  DispatchBuffer send_back(Buffer partial) const;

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
  std::vector<Message> slot_messages(const Tensor& sorted, int64_t part_rows) const;
  std::vector<Message> expert_messages(const Tensor& rows) const;

  const ModelContext& context_;
  int64_t local_experts_;
  Buffer slots_;
  Buffer offsets_;
  int64_t expert_rows_;
  std::vector<Run> slot_runs_;
  std::vector<Run> expert_runs_;
};

}  // namespace weft
