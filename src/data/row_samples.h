// Tokenises each kind of row that is one sample, for RowFormat::append().
#pragma once

#include "data/row_format.h"

namespace weft {

Sample completion_sample(const RowFormat& format, const Row& row, RowTools& tools,
                         RowCounts& counts);
Sample conversation_sample(const RowFormat& format, const Row& row, RowTools& tools,
                           RowCounts& counts);
/// Follows TRL's DPOTrainer.
Sample pair_sample(const RowFormat& format, const Row& row, RowTools& tools, RowCounts& counts);
/// Follows lm-evaluation-harness.
Sample choices_sample(const RowFormat& format, const Row& row, RowTools& tools, RowCounts& counts);
Sample labelled_sample(const RowFormat& format, const Row& row, RowTools& tools, RowCounts& counts);

/// Returns where `token` already closes `ids`, or else their size. Only white space and the
/// template's closing tokens may follow it, as the newline that chat templates write after an EOS.
size_t find_closing(std::span<const int32_t> ids, int32_t token, const Tokenizer& tokenizer);
/// Appends `token`, unless it already closes the text at ids[start...]. Returns whether it did.
bool close_once(std::vector<int32_t>& ids, size_t start, int32_t token, const Tokenizer& tokenizer);

}  // namespace weft
