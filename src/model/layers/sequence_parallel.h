// The two collectives of tensor parallelism with sequence parallelism. They run on the link stream,
// so they overlap whatever is computed between starting one and asking for its result.
#pragma once

#include <utility>

#include "model/context.h"

namespace weft {

/// The result of a collective on the link stream that may still be running. It keeps the rows that
/// were sent alive until then.
template <class Rows>
class Pending {
 public:
  /// For rows that need no communication.
  explicit Pending(Rows here = {}) : received_(std::move(here)) {}
  /// Call this right after starting the collective.
  Pending(const ModelContext& context, Rows sent, Rows received)
      : compute_(&context.compute),
        sent_(std::move(sent)),
        received_(std::move(received)),
        done_(context.link.record()) {}

  /// Makes the compute stream wait for the collective.
  const Rows& get() {
    if (compute_ != nullptr) compute_->wait(std::exchange(done_, {}));
    sent_ = {};
    return received_;
  }
  Rows take() {
    get();
    return std::move(received_);
  }

 private:
  Stream* compute_ = nullptr;
  Rows sent_;
  Rows received_;
  Event done_;
};
using PendingRows = Pending<Buffer>;

/// All-gathers the tensor ranks' own rows. If `own` borrows memory, that must outlive the gather.
inline Pending<Operand> gather_rows(const ModelContext& context, Operand own) {
  const int ranks = context.tensor_ranks.size();
  if (ranks == 1) return Pending<Operand>(std::move(own));
  Operand all = context.compute.allocate(own.rows.dtype, own.rows.rows * ranks, own.rows.cols);
  context.link.wait(context.compute);
  context.tensor_ranks.all_gather(context.link, own.rows, all.rows);
  return {context, std::move(own), std::move(all)};
}

/// Sums `values` over `ranks` in place. The compute stream waits, so this suits only small tensors.
inline void all_reduce_now(const ModelContext& context, Communicator& ranks, const Tensor& values) {
  if (ranks.size() == 1) return;
  context.link.wait(context.compute);
  ranks.all_reduce(context.link, values);
  context.compute.wait(context.link);
}

/// Reduce-scatters `partial` among the tensor ranks, leaving each with its own rows of the sum.
inline PendingRows reduce_scatter_rows(const ModelContext& context, Buffer partial) {
  if (context.tensor_ranks.size() == 1) return PendingRows(std::move(partial));
  Buffer own = context.allocate(context.rows.own_rows, partial.cols);
  context.link.wait(context.compute);
  context.tensor_ranks.reduce_scatter(context.link, partial, own);
  return {context, std::move(partial), std::move(own)};
}

}  // namespace weft
