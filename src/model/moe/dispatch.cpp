#include "model/moe/dispatch.h"

#include <algorithm>
#include <utility>

#include "model/moe/expert_pool.h"

namespace weft {
namespace {

/// A dry run has no real routing to count, so it assumes that every rank routes evenly.
void write_even_offsets(int64_t slots, const Tensor& all_offsets) {
  const int64_t experts = all_offsets.cols - 1;
  for (int64_t index = 0; index < all_offsets.size(); ++index) {
    all_offsets.as<int32_t>()[index] = narrow<int32_t>(index % all_offsets.cols * slots / experts);
  }
}

}  // namespace

Dispatch::Dispatch(const ModelContext& context, const Tensor& choices)
    : context_(context),
      local_experts_(context.config.moe.experts / context.mesh.layout().expert),
      slots_(context.compute.allocate(DType::i32, choices.rows, choices.cols)),
      offsets_(context.compute.allocate(DType::i32, 1, context.config.moe.experts + 1)),
      expert_rows_(choices.size()) {
  Stream& compute = context.compute;
  kernels::sort_by_expert(compute, choices, slots_, offsets_);
  if (!communicates()) return;

  // The buffer has one row of offsets from each member of the group, and then one for this rank's
  // experts. The upload may outlive the buffer, which is safe because the host writes to pinned
  // memory only after waiting for the stream.
  const int members = context.dispatch_ranks.size();
  const Buffer pinned =
      compute.device().arena(Space::host).allocate(DType::i32, members + 1, offsets_.cols);
  gather_offsets(pinned.row_range(0, members));
  Tensor staged = pinned;
  std::vector<int32_t> made_up;
  if (compute.device().dry()) {
    made_up.resize(staged.size());
    staged.data = made_up.data();
    write_even_offsets(slots_.size(), staged);
  }
  const Tensor expert_offsets = staged.row_range(members, 1).col_range(0, local_experts_ + 1);
  list_runs(staged.row_range(0, members), expert_offsets);
  offsets_ = compute.allocate(DType::i32, 1, expert_offsets.cols);
  compute.transfer(expert_offsets, offsets_);
}

void Dispatch::gather_offsets(const Tensor& staged) const {
  Stream& compute = context_.compute;
  const Buffer gathered = compute.allocate(DType::i32, staged.rows, staged.cols);
  context_.link.wait(compute);
  context_.dispatch_ranks.all_gather(context_.link, offsets_, gathered);
  compute.wait(context_.link);
  compute.transfer(gathered, staged);
  compute.synchronize();
}

// Both lists are ordered by expert, so the sends and receives between two members match in order.
void Dispatch::list_runs(const Tensor& all_offsets, const Tensor& expert_offsets) {
  const auto slots_of = [&](int member, int64_t expert) {
    const int32_t* offset = all_offsets.row_range(member, 1).as<int32_t>() + expert;
    return Run{.first = offset[0], .count = offset[1] - offset[0]};
  };
  const int slices = context_.mesh.layout().expert_tensor;
  for (int64_t expert = 0; expert < context_.config.moe.experts; ++expert) {
    const Run run = slots_of(context_.dispatch_ranks.rank(), expert);
    for (int slice = 0; slice < slices; ++slice) {
      slot_runs_.push_back(
          {narrow(expert / local_experts_ * slices + slice), run.first, run.count});
    }
  }
  const int64_t first_expert = context_.mesh.expert_rank() * local_experts_;
  expert_rows_ = 0;
  for (int64_t local = 0; local < local_experts_; ++local) {
    expert_offsets.as<int32_t>()[local] = narrow<int32_t>(expert_rows_);
    for (int member = 0; member < all_offsets.rows; ++member) {
      expert_runs_.push_back({member, expert_rows_, slots_of(member, first_expert + local).count});
      expert_rows_ += expert_runs_.back().count;
    }
  }
  expert_offsets.as<int32_t>()[local_experts_] = narrow<int32_t>(expert_rows_);
}

std::vector<Message> Dispatch::messages(const std::vector<Run>& runs, const Tensor& rows,
                                        int64_t part_rows) const {
  std::vector<Message> list;
  list.reserve(runs.size());
  for (const auto& [peer, first, count] : runs) {
    const int part = peer % context_.mesh.layout().expert_tensor;
    list.push_back({peer, rows.row_range(part * part_rows + first, count)});
  }
  return list;
}

Arena& Dispatch::arena() const {
  ExpertPool* pool = context_.expert_pool;
  return pool != nullptr ? pool->arena() : context_.compute.device().arena(Space::device);
}

Buffer Dispatch::allocate(int64_t cols) const {
  if (context_.expert_pool != nullptr) return arena().allocate(context_.dtype, expert_rows_, cols);
  // The size does not depend on the routing, so that every step places its buffers as the dry run
  // did.
  const int64_t most_of_a_member = slots_.rows * std::min(slots_.cols, local_experts_);
  return context_.allocate(most_of_a_member * context_.dispatch_ranks.size(), cols);
}

PendingRows Dispatch::send_rows(const Tensor& own) const {
  Buffer sorted = context_.allocate(slots_.size(), own.cols);
  kernels::permute(context_.compute, slots_, own, sorted);
  return send(std::move(sorted));
}

PendingRows Dispatch::send(Buffer sorted) const {
  if (!communicates()) return PendingRows(std::move(sorted));
  Buffer received = allocate(sorted.cols);
  context_.link.wait(context_.compute);
  context_.dispatch_ranks.exchange(context_.link, messages(slot_runs_, sorted),
                                   messages(expert_runs_, received));
  return {context_, std::move(sorted), std::move(received)};
}

PendingRows Dispatch::send_back(Buffer partial) const {
  if (!communicates()) return PendingRows(std::move(partial));
  Buffer returned =
      context_.allocate(context_.mesh.layout().expert_tensor * slots_.size(), partial.cols);
  context_.link.wait(context_.compute);
  context_.dispatch_ranks.exchange(context_.link, messages(expert_runs_, partial),
                                   messages(slot_runs_, returned, slots_.size()));
  return {context_, std::move(partial), std::move(returned)};
}

kernels::ExpertResults Dispatch::results(const Tensor& returned, const Tensor& gates) const {
  return {slots_, gates, returned, context_.mesh.layout().expert_tensor};
}

}  // namespace weft
