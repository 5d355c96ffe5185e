// Finds the tokens that spans of a text have become, without tracking offsets while encoding.
#pragma once

#include <span>

#include "tokenizer/encoder.h"

namespace weft::tokenizing {

/// `ids` are encode() of `text`, and `bounds` the rising starts and ends of spans in it, in bytes.
/// Returns for each id whether it overlaps a span, which is transformers' rule for its masks.
std::vector<bool> tokens_in_spans(std::string_view text, std::span<const int32_t> ids,
                                  std::span<const size_t> bounds, Encoder& encoder);

}  // namespace weft::tokenizing
