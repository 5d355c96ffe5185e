// For reading files that anybody may have made.
#pragma once

#include "io/file.h"

namespace weft::hub {

/// These refuse the file as cut off if it ends first.
std::string read_bytes(const File& file, int64_t offset, int64_t count);
int64_t read_int64(const File& file, int64_t offset);

bool starts_with(const File& file, std::string_view start);

/// Refuses `file` as not being what its name says.
[[noreturn]] void refuse_broken(const std::filesystem::path& file, const std::string& reason);

/// Text from a file as a message may show it: short, quoted, with control characters escaped.
std::string shown(std::string_view text);

}  // namespace weft::hub
