#include "model/moe/dispatch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/routing.h"
#include "kernels/sharing.h"
#include "model/moe/expert_pool.h"
#include "parallel/network.h"

namespace weft {
namespace {

/// A dry run has no real routing to count, so it assumes that every rank routes evenly. Each
/// sends its odd rows to other experts, so that all ranks receive alike and need the same memory.
void write_even_offsets(int64_t slots, const Tensor& all_offsets) {
  const int64_t experts = all_offsets.cols - 1;
  const int64_t members = all_offsets.rows;
  for (int64_t index = 0; index < all_offsets.size(); ++index) {
    const int64_t all_before = index % all_offsets.cols * slots * members / experts;
    all_offsets.as<int32_t>()[index] =
        narrow<int32_t>((all_before + index / all_offsets.cols) / members);
  }
}

int64_t local_experts(const ModelContext& context) {
  return context.config.moe.experts / context.mesh.layout().expert;
}

}  // namespace

int64_t Dispatch::most_rows(const ModelContext& context, int64_t rows) {
  return context.dispatch_ranks.size() * rows *
         std::min<int64_t>(context.config.moe.top_k, local_experts(context));
}

Dispatch::Dispatch(const ModelContext& context, const RoundLimits& limits, const Tensor& choices,
                   int64_t room)
    : context_(context),
      limits_(limits),
      slots_(context.compute.allocate(DType::i32, choices.rows, choices.cols)) {
  Stream& compute = context.compute;
  const int members = context.dispatch_ranks.size();
  const int64_t most = most_rows(context, choices.rows);
  const int64_t most_rounds = std::max(limits.least_rounds, divide_up(most, limits.capacity));
  offsets_ = compute.allocate(DType::i32, most_rounds, local_experts(context) + 1);
  gathered_ = compute.allocate(DType::i32, members, context.config.moe.experts + 1);
  const Tensor own = gathered_.row_range(context.dispatch_ranks.rank(), 1);
  kernels::sort_by_expert(compute, choices, slots_, own);
  // The first offset is always 0, so its place carries the rows for which there is no room, as a
  // float.
  kernels::fill(compute, static_cast<float>(std::max<int64_t>(most - room, 0)),
                Tensor::over(own.data, DType::fp32, 1, 1));

  // The buffer has the members' offsets, and then those of the rounds. Their upload may outlive it,
  // which is safe because the next layer's counts arrive only after that upload.
  pinned_ = compute.device()
                .arena(Space::host)
                .allocate(DType::i32, 1, gathered_.size() + offsets_.size());
  context.link.wait(compute);
  context.dispatch_ranks.all_gather(context.link, own, gathered_);
  context.link.transfer(gathered_.flat(), pinned_.col_range(0, gathered_.size()));
  counted_ = context.link.record();
}

void Dispatch::wait_for_counts() {
  if (!pinned_) return;
  Device& device = context_.compute.device();
  device.synchronize(std::exchange(counted_, {}));
  std::vector<int32_t> made_up(device.dry() ? pinned_.size() : 0);
  int32_t* words = device.dry() ? made_up.data() : pinned_.as<int32_t>();
  GroupCounts counts{.offsets = Tensor::over(words, DType::i32, gathered_.rows, gathered_.cols),
                     .slices = context_.mesh.layout().expert_tensor};
  if (device.dry()) write_even_offsets(slots_.size(), counts.offsets);
  const int64_t most = most_rows(context_, slots_.rows);
  for (int64_t member = 0; member < gathered_.rows; ++member) {
    const auto lacking = std::bit_cast<float>(std::exchange(words[member * gathered_.cols], 0));
    counts.room.push_back(lacking == 0 ? INT64_MAX : most - static_cast<int64_t>(lacking));
  }
  rounds_ = plan_rounds(counts, context_.dispatch_ranks.rank(), limits_);

  const Tensor used = offsets_.row_range(0, std::ssize(rounds_));
  const Tensor staged = Tensor::over(words + gathered_.size(), DType::i32, used.rows, used.cols);
  for (int64_t round = 0; round < used.rows; ++round) {
    std::ranges::copy(rounds_[round].offsets, staged.row_range(round, 1).as<int32_t>());
  }
  context_.compute.transfer(staged, used);
  gathered_ = {};
  pinned_ = {};
}

Arena& Dispatch::arena() const {
  ExpertPool* pool = context_.expert_pool;
  return pool != nullptr ? pool->arena() : context_.compute.device().arena(Space::device);
}

ExpertRows Dispatch::expert_rows(int64_t round) const {
  return {offsets_.row_range(round, 1), &arena(), rounds_[round].rows()};
}

std::vector<Message> Dispatch::messages(const std::vector<Round::Run>& runs, const Tensor& rows,
                                        int64_t part_rows) const {
  std::vector<Message> list;
  list.reserve(runs.size());
  for (const Round::Run& run : runs) {
    const int part = run.peer % context_.mesh.layout().expert_tensor;
    list.push_back({run.peer, rows.row_range(part * part_rows + run.first, run.count)});
  }
  return list;
}

void Dispatch::leave_room_for(int64_t rows) const {
  kernels::sharing_of(context_.compute.device())
      .leave_room(most_channels(context_.link.role()),
                  rows * context_.config.hidden * size_of(context_.dtype));
}

PendingRows Dispatch::send_runs(const Round& round, const Tensor& sorted,
                                const Event& ready) const {
  Buffer received = arena().allocate(sorted.dtype, round.rows(), sorted.cols);
  context_.link.wait(ready);
  context_.dispatch_ranks.exchange(context_.link, messages(round.slot_runs, sorted),
                                   messages(round.expert_runs, received));
  return {context_, {}, std::move(received)};
}

PendingRows Dispatch::send(int64_t round, const Tensor& sorted, const Event& ready) const {
  return send_runs(rounds_[round], sorted, ready);
}

PendingRows Dispatch::send_again(int64_t round, const Tensor& sorted) const {
  Round dropped = rounds_[round];
  const auto is_kept = [](const Round::Run& run) { return run.is_kept; };
  std::erase_if(dropped.slot_runs, is_kept);
  std::erase_if(dropped.expert_runs, is_kept);
  if (dropped.is_kept) {
    if (dropped.slot_runs.empty()) return PendingRows();
    dropped.offsets = {0};
  }
  return send_runs(dropped, sorted, context_.compute.record());
}

bool Dispatch::sends_again() const {
  return !std::ranges::all_of(rounds_, [](const Round& round) {
    return round.is_kept && std::ranges::all_of(round.slot_runs, &Round::Run::is_kept);
  });
}

PendingRows Dispatch::send_back(int64_t round, Buffer partial, const Tensor& returned) const {
  const Round& plan = rounds_[round];
  context_.link.wait(context_.compute);
  context_.dispatch_ranks.exchange(context_.link, messages(plan.expert_runs, partial),
                                   messages(plan.slot_runs, returned, slots_.size()));
  return {context_, std::move(partial), {}};
}

}  // namespace weft
