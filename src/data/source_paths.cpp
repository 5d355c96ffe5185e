#include "data/source_paths.h"

#include <glob.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <memory>

#include "base/words.h"
#include "data/options.h"
#include "io/file.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

struct Entry {
  std::string_view weight_text;
  std::optional<double> weight;
  std::string_view path;
};

std::string_view unquoted(std::string_view text) {
  text = without_blanks(text);
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

Entry split_entry(std::string_view text) {
  text = unquoted(text);
  const size_t blank = text.find_first_of(" \t");
  if (blank == text.npos) return {.path = text};
  const std::string_view word = text.substr(0, blank);
  const bool percent = word.ends_with('%');
  const char* end = word.data() + word.size() - (percent ? 1 : 0);
  double weight = 0;
  const auto parsed = std::from_chars(word.data(), end, weight);
  if (parsed.ec != std::errc() || parsed.ptr != end) return {.path = text};
  return {word, percent ? weight / 100 : weight, unquoted(text.substr(blank))};
}

bool names_data(const fs::path& path) {
  return path_exists(path) || path_exists(path.string() + ".idx") ||
         path_exists(path.string() + ".bin");
}

/// Folders that exist are taken as they are spelt, even with a bracket in their name.
std::string as_glob(const fs::path& path) {
  fs::path walked;
  fs::path pattern;
  for (const fs::path& part : path) {
    walked /= part;
    const bool literal = path_exists(walked);
    std::string spelt;
    for (char letter : part.string()) {
      if (literal && std::string_view("*?[]{}\\").find(letter) != std::string::npos) spelt += '\\';
      spelt += letter;
    }
    pattern /= spelt;
  }
  return pattern;
}

std::vector<fs::path> expand(const fs::path& path) {
  if (names_data(path)) return {path};
  for (const char* suffix : {"", ".idx"}) {
    glob_t found{};
    const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
    if (glob((as_glob(path) + suffix).c_str(), GLOB_BRACE | GLOB_NOSORT, nullptr, &found) == 0) {
      return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
    }
  }
  return {};
}

SourceFile identify(const fs::path& path, const std::string& key) {
  const std::string name = path;
  if (path_exists(name + ".idx")) return {FileKind::megatron, path};
  if (!path_exists(path) && path_exists(name + ".bin")) return {FileKind::llm_c, name + ".bin"};
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    refuse("{}: {} is a folder. Name the files in it, as in {}.", key, name,
           (path / "*.jsonl").string());
  }
  const fs::path prefix = path.parent_path() / path.stem();
  if (path.extension() == ".idx") return {FileKind::megatron, prefix};
  if (path.extension() == ".bin") {
    if (path_exists(prefix.string() + ".idx")) return {FileKind::megatron, prefix};
    return {FileKind::llm_c, path};
  }
  if (const auto kind = text_kind(path)) return {*kind, path};
  refuse(
      "{}: {} is not a Megatron prefix, an llm.c .bin, a .txt or a .jsonl. Rename or convert it.",
      key, name);
}

SourcePaths find_source(const std::string& text, const std::string& key) {
  const Entry entry = split_entry(text);
  if (entry.weight && !(*entry.weight >= 0 && std::isfinite(*entry.weight))) {
    refuse("{}: the weight {} of {} is not a number from 0 up.", key, entry.weight_text,
           entry.path);
  }
  SourcePaths source{std::string(entry.path), entry.weight, {}};
  for (const fs::path& path : expand(source.name)) source.files.push_back(identify(path, key));
  if (source.files.empty()) {
    const bool has_megatron_suffix = path_exists(source.name + "_text_document.idx");
    refuse("{}: no file matches {}. {}", key, source.name,
           has_megatron_suffix ? "Add _text_document to the prefix."
           : source.name.find(' ') != std::string::npos
               ? "An entry is one path or glob, after an optional weight; repeat the key for more."
               : "Check the path; in a deck it is relative to the deck.");
  }
  std::sort(source.files.begin(), source.files.end(),
            [](const SourceFile& left, const SourceFile& right) { return left.path < right.path; });
  source.files.erase(std::unique(source.files.begin(), source.files.end()), source.files.end());
  for (SourceFile& file : source.files) file.is_last = &file == &source.files.back();
  return source;
}

}  // namespace

std::string anchor_source(std::string_view text, const fs::path& base) {
  Entry entry = split_entry(text);
  if (entry.weight && names_data(base / unquoted(text))) entry = {.path = unquoted(text)};
  fs::path path = entry.path;
  if (const char* home = std::getenv("HOME"); home != nullptr && entry.path.starts_with("~/")) {
    path = fs::path(home) / entry.path.substr(2);
  }
  if (path.empty()) refuse("an entry of data.train or data.valid names no file.");
  path = fs::absolute(base / path);
  // Behind a symbolic link, ".." leads elsewhere than the spelling suggests.
  std::error_code ignored;
  if (!path_exists(path.parent_path()) ||
      fs::equivalent(path.parent_path(), path.parent_path().lexically_normal(), ignored)) {
    path = path.lexically_normal();
  }
  return entry.weight ? fmt::format("{} {}", entry.weight_text, path.string()) : path.string();
}

std::vector<SourcePaths> find_sources(const std::vector<std::string>& entries,
                                      const std::string& key) {
  std::vector<SourcePaths> sources;
  for (const std::string& entry : entries) {
    sources.push_back(find_source(entry, key));
    if (sources.back().weight.has_value() != sources.front().weight.has_value()) {
      refuse("{}: only one of {} and {} has a weight. Give one to all sources, or to none.", key,
             sources.front().name, sources.back().name);
    }
  }
  return sources;
}

std::optional<FileKind> text_kind(const fs::path& path) {
  fs::path name = folded(path.filename().string());
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd") {
    name = name.stem();
  }
  const fs::path extension = name.extension();
  if (extension == ".txt") return FileKind::text;
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    return FileKind::json_lines;
  }
  return {};
}

}  // namespace weft
