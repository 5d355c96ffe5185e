#pragma once

#include "kernels/tensor.h"

namespace weft::host {

/// Copies between two matrices of the same shape on the calling thread, converting the type. At
/// least one of them must be fp32.
void convert(const Tensor& from, const Tensor& to);

}  // namespace weft::host
