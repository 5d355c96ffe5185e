#include "parallel/mesh.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"

namespace weft {
namespace {

/// Returns `count` ranks that are `stride` apart, with `rank` at index `position`.
Group axis(int rank, int position, int count, int stride) {
  Group group(count);
  for (int i = 0; i < count; ++i) group[i] = rank + (i - position) * stride;
  return group;
}

}  // namespace

int position_in(const Group& group, int rank) {
  const auto found = std::lower_bound(group.begin(), group.end(), rank);
  expect(found != group.end() && *found == rank, "a rank to be in its group");
  return static_cast<int>(found - group.begin());
}

std::string describe(const Group& group) {
  constexpr size_t most_listed = 8;
  if (group.size() == 1) return fmt::format("rank {}", group[0]);
  if (group.size() <= most_listed) return fmt::format("ranks {}", fmt::join(group, ", "));
  return fmt::format("{} ranks ({}, {}, ... {})", group.size(), group[0], group[1], group.back());
}

Group Mesh::tensor_group() const { return axis(rank_, tensor_rank(), layout_.tensor, 1); }

Group Mesh::context_group() const {
  return axis(rank_, context_rank(), layout_.context, layout_.tensor);
}

Group Mesh::pipeline_group() const {
  return axis(rank_, stage(), layout_.pipeline, layout_.stage_ranks());
}

Group Mesh::sample_group() const {
  const int count = layout_.context * layout_.tensor;
  return axis(rank_, rank_ % count, count, 1);
}

Group Mesh::dispatch_group() const {
  return axis(rank_, rank_ % layout_.dispatch_ranks(), layout_.dispatch_ranks(), 1);
}

Group Mesh::replica_group(const Replication& replication) const {
  if (replication.of_experts) {
    const int stride = layout_.dispatch_ranks();
    expect(layout_.stage_ranks() % stride == 0, "the experts' ranks to divide a stage");
    const int first_holder = rank_ - expert_tensor_rank() % replication.tensor_ranks;
    Group group;
    for (const int first : axis(first_holder, rank_ % layout_.stage_ranks() / stride,
                                layout_.stage_ranks() / stride, stride)) {
      for (int j = 0; j < replication.tensor_ranks; ++j) group.push_back(first + j);
    }
    return group;
  }
  const int holders = replication.tensor_ranks;
  expect(holders > 0 && layout_.tensor % holders == 0, "a slice's holders to divide the ranks");
  std::vector<int> stages{stage()};
  if (replication.both_ends && layout_.pipeline > 1) stages = {0, layout_.pipeline - 1};

  const int tensor_groups = layout_.data * layout_.context;
  const int first_holder = tensor_rank() / holders * holders;
  Group group;
  for (const int holding_stage : stages) {
    for (int i = 0; i < tensor_groups; ++i) {
      const int first = (holding_stage * tensor_groups + i) * layout_.tensor + first_holder;
      for (int j = 0; j < holders; ++j) group.push_back(first + j);
    }
  }
  return group;
}

}  // namespace weft
