#pragma once

#include <filesystem>
#include <string_view>

namespace weft {

/// Turns a path that the user typed into an absolute one without "." or "..". Links keep their
/// names, and "~/" is the home folder. A part that only a shell could replace, such as $SCRATCH or
/// ~name, is refused with the cause alone, unless something really has that name.
std::filesystem::path anchor_path(std::string_view text, const std::filesystem::path& base);

}  // namespace weft
