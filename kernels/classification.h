// What only a classifier needs. It has a row for each sample, so none of this is tuned.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

void tanh_forward(Stream& stream, const Tensor& in_place);

/// Turns `gradient` from that of tanh's result `out` into that of its input.
void tanh_backward(Stream& stream, const Tensor& out, const Tensor& gradient);

/// hits[r] = 1 if the first of row r's largest logits is at labels[r], and else 0. `labels` is i32
/// and `hits` fp32.
void mark_correct(Stream& stream, const Tensor& logits, const Tensor& labels, const Tensor& hits);

}  // namespace weft::kernels
