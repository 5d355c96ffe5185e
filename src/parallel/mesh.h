#pragma once

#include <string>
#include <vector>

namespace weft {

/// How the ranks are arranged: pipeline x data x context x tensor, with tensor innermost.
struct Layout {
  int pipeline = 1;
  int data = 1;
  int context = 1;
  int tensor = 1;
  int virtual_stages = 1;  ///< On each pipeline rank.
  /// Experts see a stage's ranks refolded into expert-data x expert x expert-tensor.
  int expert = 1;
  int expert_tensor = 1;

  int ranks() const { return pipeline * data * context * tensor; }
  int stage_ranks() const { return data * context * tensor; }
  /// Those that together hold one copy of a layer's experts.
  int dispatch_ranks() const { return expert * expert_tensor; }
  int total_virtual_stages() const { return pipeline * virtual_stages; }
};

/// World ranks, ascending.
using Group = std::vector<int>;

/// Where `rank`, which must be a member, stands in `group`.
int position_in(const Group& group, int rank);
/// As "ranks 0, 2" or "64 ranks (0, 8, ... 504)".
std::string describe(const Group& group);

/// Which ranks hold the same slice of a parameter, and so sum its gradient. All data and context
/// ranks of a stage do, unless it is the experts'.
struct Replication {
  /// How many neighbouring tensor ranks hold one slice: 1 if it is cut, all if it is not.
  int tensor_ranks = 1;
  /// The first and the last stage both hold it, as they do tied embeddings.
  bool both_ends = false;
  /// It is a slice of the experts, which the expert-data ranks hold.
  bool of_experts = false;

  bool operator==(const Replication&) const = default;
};

/// One rank's place in a layout. Arithmetic only.
class Mesh {
 public:
  Mesh(const Layout& layout, int rank) : layout_(layout), rank_(rank) {}

  const Layout& layout() const { return layout_; }
  int rank() const { return rank_; }

  int tensor_rank() const { return rank_ % layout_.tensor; }
  int context_rank() const { return rank_ / layout_.tensor % layout_.context; }
  int data_rank() const { return rank_ / (layout_.tensor * layout_.context) % layout_.data; }
  int stage() const { return rank_ / (layout_.tensor * layout_.context * layout_.data); }
  int expert_tensor_rank() const { return rank_ % layout_.expert_tensor; }
  int expert_rank() const { return rank_ / layout_.expert_tensor % layout_.expert; }

  /// The ranks that differ from this one along one axis only.
  Group tensor_group() const;
  Group context_group() const;
  Group pipeline_group() const;

  /// The tensor and context ranks, which share the rows of the same samples.
  Group sample_group() const;
  /// The expert and expert-tensor ranks, among which rows travel to their experts.
  Group dispatch_group() const;
  Group replica_group(const Replication& replication) const;

 private:
  Layout layout_;
  int rank_;
};

}  // namespace weft
