// Helpers for reading weight files, which may be damaged or hostile.
#pragma once

#include "io/file.h"

namespace weft::hub {

/// These refuse the file as cut off if it ends first.
std::string read_bytes(const File& file, int64_t offset, int64_t count);
int64_t read_int64(const File& file, int64_t offset);

/// Refuses `file` as damaged.
[[noreturn]] void refuse_broken(const std::filesystem::path& file, const std::string& reason);

/// Prepares text from a file for a message: shortened, quoted, with control characters escaped.
std::string shown(std::string_view text);

}  // namespace weft::hub
