// A dense model seen as a mixture of experts that computes the same function.
#pragma once

#include "hub/model_files.h"

namespace weft {

struct UpcycleOptions {
  int64_t experts = 0;
  int64_t top_k = 0;
  /// Each MLP is split into this many slices. One expert for each slice makes a group.
  int64_t granularity = 1;
  uint64_t seed = 0;  ///< Seeds the routers' initial weights.

  /// Whether the router gets no gradient: a token picks one group, whose gates always sum to 1.
  bool starves_router() const { return top_k == granularity; }
};

/// The result stores no weights. It reads them from `dense`, which must outlive it. `left_out`
/// receives the names of the tensors in heads that the task does not use.
ModelFiles upcycle(const ModelFiles& dense, const UpcycleOptions& options,
                   std::vector<std::string>& left_out);

}  // namespace weft
