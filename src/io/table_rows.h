// The messages between weft and weft-tables, the program that reads Parquet, Arrow and CSV. Arrow
// stays out of weft's own process, because its libraries take long to load, and a damaged file can
// crash them.
//
// weft sends a ByteRange. weft-tables answers with that range's rows in any number of messages, and
// then with an empty one.
#pragma once

#include "base/counts.h"

namespace weft {

/// An answer is a text and then this trailer. The text is JSON Lines, or the message of an error.
struct TableTrailer {
  int64_t exit_code = 0;  ///< That of the error, or 0.
  int64_t first_row = 0;
  int64_t position = 0;
  int64_t has_cells = 0;
};

}  // namespace weft
