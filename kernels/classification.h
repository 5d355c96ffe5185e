// Kernels that only the classification head needs. They see one row per sample, so they are not
// tuned for speed.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

void tanh_forward(Stream& stream, const Tensor& in_place);

/// Replaces `gradient`, the gradient of tanh's output `out`, with the gradient of tanh's input.
void tanh_backward(Stream& stream, const Tensor& out, const Tensor& gradient);

/// Sets hits[r] to 1 if the argmax of row r is labels[r], and otherwise to 0. Ties go to the lowest
/// index. `labels` is i32 and `hits` is fp32.
void mark_correct(Stream& stream, const Tensor& logits, const Tensor& labels, const Tensor& hits);

}  // namespace weft::kernels
