#pragma once

#include <filesystem>
#include <string_view>

namespace weft {

/// Turns a path that the user typed into an absolute one without "." or "..". Links keep their
/// names, and "~/" is the home folder. A part that only a shell could expand, such as $SCRATCH or
/// ~name, is refused unless a file really has that name. The caller adds the key to the message.
std::filesystem::path anchor_path(std::string_view text, const std::filesystem::path& base);

}  // namespace weft
