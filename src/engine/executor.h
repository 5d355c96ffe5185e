#pragma once

#include <span>

#include "engine/schedule.h"
#include "memory/chunk_store.h"
#include "model/model.h"

namespace weft {

/// The parts of one pipeline stage that a schedule runs on.
struct Stage {
  const ModelContext& context;
  const Model& model;
  ChunkStore& store;
  Communicator& pipeline;
};

/// Runs one rank's schedule. Without a pipeline that is simply each micro-batch's forward and
/// backward pass in turn.
void execute(const Stage& stage, const Schedule& schedule, std::span<const MicroBatch> batches);

}  // namespace weft
