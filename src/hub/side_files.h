// The files other than config.json that accompany a model's weights.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace weft {

/// Maps the names of tokenizer files, chat templates, the generation config and `auto_map` code to
/// their bytes. A name may have one folder, as in additional_chat_templates/tools.jinja.
using SideFiles = std::map<std::string, std::string>;

/// Reads the side files in `folder`. They include the Python files that the `auto_map` of `config`
/// or of the tokenizer leads to, which weft copies but never runs.
SideFiles read_side_files(const std::filesystem::path& folder, const std::string& config = "{}");

/// The names of the side files in `folder`, without Python files.
std::vector<std::string> list_side_files(const std::filesystem::path& folder);

/// Whether `name` may be a key of SideFiles, and so be written below a folder.
bool is_side_file_name(const std::string& name);

}  // namespace weft
