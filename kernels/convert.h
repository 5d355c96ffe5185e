#pragma once

#include "kernels/tensor.h"

namespace weft::host {

/// Copies between matrices of one shape on the calling thread. One of them is fp32.
void convert(const Tensor& from, const Tensor& to);

}  // namespace weft::host
