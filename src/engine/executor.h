#pragma once

#include <functional>
#include <span>

#include "engine/schedule.h"
#include "memory/chunk_store.h"
#include "model/model.h"

namespace weft {

/// The pipeline group's communicators. Each direction has one, with a stream of its own, so that a
/// stage can receive its next activation while it sends a gradient.
struct PipelineRanks {
  Communicator& forward;
  Communicator& backward;
};

/// Collective.
PipelineRanks connect_pipeline(Network& network, const Mesh& mesh);

/// Is shown what each pass of a unit has made: this rank's own rows of the residual stream, or of
/// its gradient.
using UnitObserver =
    std::function<void(const UnitParameters&, bool backward, const MicroBatch&, const Tensor&)>;

/// The parts of one pipeline stage that a schedule runs on.
struct Stage {
  const ModelContext& context;
  const Model& model;
  ChunkStore& store;
  PipelineRanks pipeline;
  UnitObserver observer;  ///< Optional.
};

/// Runs one rank's schedule. Without a pipeline that is simply each micro-batch's forward and
/// backward pass in turn.
void execute(const Stage& stage, const Schedule& schedule, std::span<const MicroBatch> batches);

}  // namespace weft
