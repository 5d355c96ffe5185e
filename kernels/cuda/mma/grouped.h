// weft's own grouped GEMMs. They launch one thread block for each tile, so the GPU deals the work
// to whichever SMs are free, and the host never waits for the offsets. Results repeat bit for bit.
#pragma once

#include "kernels/cuda/grouped/problem.h"

namespace weft::mma {

using grouped::Format;
using grouped::Operand;
using grouped::Product;

/// The factors of one product, as kernels/cuda/grouped/problem.h describes them. The widths of all
/// matrices are multiples of 16 bytes.
struct Term {
  const std::int32_t* offsets;
  Operand a;
  Operand b;
};

struct Problem {
  Product product;
  Format format;
  int experts;
  int out;
  int in;
  int rows;  ///< At least the last offset. A weight gradient does not use this.
  Term first;
  Term second;  ///< Optional, and only in a weight gradient, which then adds both products.
  Operand d;
  bool overwrites;  ///< Whether a weight gradient starts from zero, even for experts without rows.
  int spacing;
  void* stream;
};

/// Whether this build has code for the current GPU and this format. fp8 needs sm_89 or later,
/// and CUDA 12.4.
bool supports(Format format);
/// Any product, with mma.sync. Returns null on success, and otherwise an error message.
const char* multiply(const Problem& problem);
/// The same for a weight gradient in fp8, with Hopper's wgmma.
const char* multiply_on_hopper(const Problem& problem);

}  // namespace weft::mma
