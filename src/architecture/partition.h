// How a model's layers are partitioned into the pipeline's virtual stages.
#pragma once

#include <vector>

#include "architecture/config.h"
#include "parallel/mesh.h"

namespace weft {

/// Returns the number of blocks in each virtual stage, chosen so that the stages cost about the
/// same. The first virtual stage also has the embedding. The last has the head, and may have no
/// block if the head costs enough. A virtual stage may end between a block's attention and its
/// feed-forward branch, each of which counts as half a block.
std::vector<double> blocks_per_virtual_stage(const ModelConfig& config, const Layout& layout,
                                             int64_t sequence_length, bool fp8 = false);

}  // namespace weft
