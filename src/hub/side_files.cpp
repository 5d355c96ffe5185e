#include "hub/side_files.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "hub/generation_config.h"
#include "io/file.h"
#include "io/json_file.h"
#include "tokenizer/files.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr int64_t max_side_file_bytes = int64_t{256} << 20;
constexpr std::string_view template_folder = "additional_chat_templates/";

std::vector<std::string> fixed_names() {
  std::vector<std::string> names(tokenizing::file_names.begin(), tokenizing::file_names.end());
  names.insert(names.end(), {"chat_template.json", generation_config_name, "processor_config.json",
                             "preprocessor_config.json", "video_preprocessor_config.json"});
  return names;
}

bool is_word_letter(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
}

std::string_view leading_word(std::string_view text) {
  return text.substr(0, std::find_if_not(text.begin(), text.end(), is_word_letter) - text.begin());
}

/// A broken link counts, so that it is refused and not passed over.
bool is_there(const fs::path& folder, const std::string& name) {
  return is_side_file_name(name) && name_is_taken(folder / name);
}

std::string read_whole(const fs::path& folder, const std::string& name) {
  const File file(folder / name);
  if (file.size() > max_side_file_bytes) {
    refuse("{} has {}; weft carries files of at most {} with a model.", file.path().string(),
           format_bytes(file.size()), format_bytes(max_side_file_bytes));
  }
  return file.read_up_to(file.size());
}

/// The values of an `auto_map` are "module.Class", or lists of such.
void append_mapped_modules(const nlohmann::json& config, std::vector<std::string>& modules) {
  if (!config.contains("auto_map")) return;
  for (const nlohmann::json& classes : config["auto_map"]) {
    for (const nlohmann::json& name : classes) {
      if (name.is_string()) modules.emplace_back(leading_word(name.get_ref<const std::string&>()));
    }
  }
}

void append_relative_imports(std::string_view code, std::vector<std::string>& modules) {
  for (const std::string_view start : {"from .", "from . import "}) {
    for (size_t at = code.find(start); at != std::string_view::npos;
         at = code.find(start, at + 1)) {
      modules.emplace_back(leading_word(code.substr(at + start.size())));
    }
  }
}

void add_code(SideFiles& files, const fs::path& folder, const std::string& config) {
  std::vector<std::string> modules;
  append_mapped_modules(parse_json(config, "config.json"), modules);
  if (files.contains("tokenizer_config.json")) {
    append_mapped_modules(read_json_file(folder / "tokenizer_config.json"), modules);
  }
  while (!modules.empty()) {
    const std::string name = modules.back() + ".py";
    modules.pop_back();
    if (files.contains(name) || !is_there(folder, name)) continue;
    files[name] = read_whole(folder, name);
    append_relative_imports(files[name], modules);
  }
}

}  // namespace

std::vector<std::string> list_side_files(const fs::path& folder) {
  std::vector<std::string> names = fixed_names();
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / template_folder, absent)) {
    names.push_back(std::string(template_folder) + entry.path().filename().string());
  }
  std::erase_if(names, [&](const std::string& name) { return !is_there(folder, name); });
  return names;
}

SideFiles read_side_files(const fs::path& folder, const std::string& config) {
  SideFiles files;
  for (const std::string& name : list_side_files(folder)) files[name] = read_whole(folder, name);
  add_code(files, folder, config);
  return files;
}

bool is_side_file_name(const std::string& name) {
  if (std::ranges::count(fixed_names(), name) > 0) return true;
  if (name.starts_with(template_folder)) {
    return name.ends_with(".jinja") && name.rfind('/') + 1 == template_folder.size() &&
           name.find('\0') == std::string::npos;
  }
  const std::string_view module = leading_word(name);
  return !module.empty() && name.substr(module.size()) == ".py";
}

}  // namespace weft
