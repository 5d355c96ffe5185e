#pragma once

#include <optional>
#include <string>
#include <vector>

namespace weft {

/// How attention spans the context ranks. `automatic` is Ulysses wherever the heads allow it.
enum class ContextMode { automatic, ulysses, ring };

/// The parallel sizes. Ranks are ordered as pipeline x data x context x tensor, with tensor
/// innermost.
struct Layout {
  int pipeline = 1;
  int data = 1;
  int context = 1;
  int tensor = 1;
  int virtual_stages = 1;  ///< Per pipeline rank.
  /// For MoE layers, the ranks of a stage are regrouped as expert-data x expert x expert-tensor.
  int expert = 1;
  int expert_tensor = 1;
  /// The number of parts that a tensor-parallel collective is split into. The default is by shape.
  std::optional<int> tensor_parts;
  ContextMode context_mode = ContextMode::automatic;
  /// The most groups in which Ulysses communicates a rank's heads. The default is by shape.
  std::optional<int> head_groups;

  int ranks() const { return pipeline * data * context * tensor; }
  /// Valid once `automatic` has been resolved. See with_context_mode().
  bool is_ring() const { return context > 1 && context_mode == ContextMode::ring; }
  int stage_ranks() const { return data * context * tensor; }
  /// The number of ranks that together hold one copy of a layer's experts.
  int dispatch_ranks() const { return expert * expert_tensor; }
  int total_virtual_stages() const { return pipeline * virtual_stages; }
};

/// A process group, as world ranks in ascending order.
using Group = std::vector<int>;

/// Returns the index of `rank`, which must be a member, in `group`.
int position_in(const Group& group, int rank);
/// Formats a group as "ranks 0, 2" or "64 ranks (0, 8, ... 504)".
std::string describe(const Group& group);

/// Says which ranks hold the same shard of a parameter, and so reduce its gradient together. Except
/// for experts, these include all the data-parallel and context-parallel ranks of a stage.
struct Replication {
  /// How many adjacent tensor-parallel ranks hold the same shard: 1 if the parameter is fully
  /// sharded, and all of them if it is replicated. For experts, these are expert-tensor ranks.
  int tensor_ranks = 1;
  /// Whether both the first and the last stage hold it, as with tied embeddings.
  bool both_ends = false;
  /// Whether it belongs to the experts, and so is replicated over the expert-data ranks.
  bool of_experts = false;

  bool operator==(const Replication&) const = default;
};

/// Computes one rank's coordinates and groups in a layout. It does not communicate.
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

  /// Each of these holds the ranks that differ from this one only along the named axis.
  Group tensor_group() const;
  Group context_group() const;
  Group pipeline_group() const;

  /// The tensor-parallel and context-parallel ranks that share the same samples.
  Group sample_group() const;
  /// The expert and expert-tensor ranks, among which tokens are dispatched to their experts.
  Group dispatch_group() const;
  Group replica_group(const Replication& replication) const;

 private:
  Layout layout_;
  int rank_;
};

}  // namespace weft
