// JSON as people save it. Refusals name the file, the line and the cause.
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

/// From the bytes of a file, in any encoding that decode_text() takes.
nlohmann::json decode_json(std::string_view bytes, const std::string& name);

nlohmann::json read_json_file(const std::filesystem::path& file,
                              int64_t max_bytes = default_text_limit);

/// Indented, with a line end, for a file that people may edit.
std::string json_file_text(const nlohmann::json& value);

}  // namespace weft
