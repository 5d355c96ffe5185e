#pragma once

#include <map>
#include <vector>

#include "memory/chunk.h"

namespace weft {

/// Updates the chunks whose rule works on whole matrices, as Muon does. A matrix is a named tensor,
/// or one of those that it fuses. ZeRO and tensor parallelism spread a matrix over many ranks, so
/// it is assembled on one of them, its owner, which transforms it and hands the result back.
///
/// The ranks that hold a set of matrices form a grid. Each tensor group in it holds every matrix
/// once, and the groups are replicas of each other. The work is done in rounds of a few chunks,
/// which bounds its memory:
///
///   1. The replicas all-gather each chunk's direction. A rank keeps its tensor-parallel shards of
///      the matrices that its group owns.
///   2. For each batch of matrices of one shape, a group's reduce-scatter assembles them on their
///      owners, and an all-gather returns them transformed.
///   3. The replicas reduce-scatter each chunk, in which every rank has filled in only its group's
///      matrices, and each rank updates its ZeRO shard.
///
/// All sums add zeros to one value, so they are exact. Collectives move more bytes than direct
/// messages would, but NCCL could not connect all pairs of a thousand ranks.
class WholeMatrices {
 public:
  /// Collective. `chunks` have one rule, and either all or none of them hold experts.
  WholeMatrices(const std::vector<Chunk*>& chunks, Device& device, Network& network,
                const Mesh& mesh);

  /// The ranks among which this rank's dense matrices, or its experts' matrices, are cut.
  static Group tensor_group(const Mesh& mesh, bool of_experts);

  /// Collective.
  void update(const UpdateStep& step);

 private:
  /// A box of a matrix that this rank's tensor group owns.
  struct Part {
    const ChunkSlot* slot = nullptr;
    const ParameterPart* source = nullptr;
    /// Of several tensor ranks that hold the same box, only the first sends it.
    bool sends = false;
    Box in_stacks;  ///< Its place among the stacks of the whole tensor group.
    Buffer values;
  };

  /// Matrices of one shape. Each rank of the tensor group has a stack with room for `depth`.
  struct Batch {
    int64_t rows = 0;
    int64_t cols = 0;
    int64_t depth = 0;
    int64_t own_count = 0;
    bool has_gaps = false;  ///< Whether the matrices were padded to an aligned shape.
    std::vector<size_t> parts;
  };

  struct Round {
    std::vector<Chunk*> chunks;
    std::vector<Part> parts;
    std::map<const Chunk*, std::vector<size_t>> parts_of;
    std::vector<Batch> batches;
  };

  Round plan_round(std::vector<Chunk*> chunks, const Mesh& mesh) const;
  void collect(Round& round, const UpdateStep& step);
  void transform(Round& round, const Batch& batch);
  void distribute(Round& round, const UpdateStep& step);

  Device& device_;
  Communicator* tensor_ranks_ = nullptr;
  int groups_ = 1;
  int group_ = 0;
  std::vector<Round> rounds_;
};

}  // namespace weft
