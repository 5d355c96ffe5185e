// Which layouts a model can take.
#pragma once

#include "architecture/config.h"
#include "parallel/mesh.h"

namespace weft {

struct BatchSizes {
  int64_t global = 1;
  int64_t micro = 1;
};

/// `wanted`, with data parallelism on the ranks that remain. Refuses an impossible layout, naming
/// the nearest ones that work.
Layout complete_layout(const ModelConfig& config, Layout wanted, int ranks,
                       const BatchSizes& batch);

}  // namespace weft
