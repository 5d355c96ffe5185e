// Reads JSON files, which may have been edited by hand. Errors name the file, line and cause.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "io/text_file.h"

namespace weft {

constexpr int max_json_depth = 64;

/// Takes // and /* */ comments, trailing commas, and Python's NaN and Infinity. Refuses a key that
/// is given twice with different values. `name` is for messages.
nlohmann::json parse_json(std::string_view text, const std::string& name);

/// Parses the bytes of a file, in any encoding that decode_text() accepts.
nlohmann::json decode_json(std::string_view bytes, const std::string& name);

nlohmann::json read_json_file(const std::filesystem::path& file,
                              int64_t max_bytes = default_text_limit);

/// Formats a value for a file that people may edit: indented, with a final newline.
std::string json_file_text(const nlohmann::json& value);

}  // namespace weft
