// Kernels on a part of each attention head: RoPE that leaves the rest of a head alone, and the keys
// of latent attention, whose heads all end in the same rotated part.
#pragma once

#include "kernels/rotary.h"

namespace weft::kernels {

/// The elements of a head that RoPE turns. There are as many as its table has columns.
struct RotaryPart {
  int64_t head_size = 0;
  int64_t first = 0;
  bool interleaved = false;  ///< Whether neighbours form the pairs, instead of the two halves.
};

/// Like `rotate`, for that part of each head.
void rotate_part(Stream& stream, Rotation direction, const Tensor& table, const Tensor& positions,
                 const RotaryPart& part, const Tensor& heads);

///   own     [rows, heads * a]
///   shared  [rows, b]
///   joined  [rows, heads * (a + b)]  Each head is its own part, followed by the shared one.
struct JoinedHeads {
  Tensor own;
  Tensor shared;
  Tensor joined;
};
void join_heads(Stream& stream, const JoinedHeads& heads);
/// Writes the gradients of the two parts, given that of the joined heads.
void join_heads_backward(Stream& stream, const JoinedHeads& gradients);

}  // namespace weft::kernels
