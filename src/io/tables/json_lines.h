// Writes a table's rows as JSON Lines, so that one parser serves every container.
#pragma once

#include "io/tables/table.h"

namespace weft::tables {

/// Appends `count` rows from `first` on. A column that is not wanted gets a 0, so that a message
/// can list its name. A row whose cells are all empty becomes a blank line.
void append_json_lines(const Rows& rows, int64_t first, int64_t count, bool has_cells,
                       std::string& out);

}  // namespace weft::tables
