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
