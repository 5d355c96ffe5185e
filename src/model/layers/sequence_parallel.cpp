#include "model/layers/sequence_parallel.h"

#include <utility>

namespace weft {

GatheredRows::GatheredRows(const ModelContext& context, Operand own)
    : compute_(context.compute), own_(std::move(own)), all_(own_) {
  if (context.tensor_ranks.size() == 1) return;
  const Tensor& part = own_.rows;
  all_ = compute_.allocate(part.dtype, part.rows * context.tensor_ranks.size(), part.cols);
  context.link.wait(compute_);
  context.tensor_ranks.all_gather(context.link, part, all_.rows);
  done_ = context.link.record();
}

const Tensor& GatheredRows::rows() {
  compute_.wait(std::exchange(done_, {}));
  own_ = {};
  return all_.rows;
}

Operand GatheredRows::take() {
  rows();
  return std::move(all_);
}

const Tensor& PendingRows::rows() {
  if (compute_ != nullptr) compute_->wait(std::exchange(done_, {}));
  sent_ = {};
  return received_;
}

Buffer PendingRows::take() {
  rows();
  return std::move(received_);
}

PendingRows reduce_scatter_rows(const ModelContext& context, Buffer partial) {
  if (context.tensor_ranks.size() == 1) return PendingRows(std::move(partial));
  Buffer own = context.allocate(context.rows.own_rows, partial.cols);
  context.link.wait(context.compute);
  context.tensor_ranks.reduce_scatter(context.link, partial, own);
  return {context, std::move(partial), std::move(own)};
}

}  // namespace weft
