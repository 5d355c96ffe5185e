#include "model/layers/sequence_parallel.h"

#include <utility>

namespace weft {

GatheredRows::GatheredRows(const ModelContext& context, const Tensor& own)
    : compute_(context.compute), all_(own) {
  if (context.tensor_ranks.size() == 1) return;
  storage_ = compute_.allocate(own.dtype, own.rows * context.tensor_ranks.size(), own.cols);
  all_ = storage_;
  context.link.wait(compute_);
  context.tensor_ranks.all_gather(context.link, own, all_);
  done_ = context.link.record();
}

const Tensor& GatheredRows::rows() {
  compute_.wait(std::exchange(done_, {}));
  return all_;
}

SummedRows::SummedRows(const ModelContext& context, Buffer partial) : compute_(context.compute) {
  if (context.tensor_ranks.size() == 1) {
    own_ = std::move(partial);
    return;
  }
  partial_ = std::move(partial);
  own_ = context.allocate(context.rows.own_rows, partial_.cols);
  context.link.wait(compute_);
  context.tensor_ranks.reduce_scatter(context.link, partial_, own_);
  done_ = context.link.record();
}

Buffer SummedRows::take() {
  compute_.wait(done_);
  partial_ = {};
  return std::move(own_);
}

}  // namespace weft
