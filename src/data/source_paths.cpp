#include "data/source_paths.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/words.h"
#include "data/file_pattern.h"
#include "io/anchor_path.h"
#include "io/file.h"
#include "io/output_path.h"
#include "io/text_file.h"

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
  const auto weight = as_number<double>(word.substr(0, word.size() - (percent ? 1 : 0)));
  if (!weight) return {.path = text};
  return {word, percent ? *weight / 100 : *weight, unquoted(text.substr(blank))};
}

bool names_data(const fs::path& path) {
  return path_exists(path) || path_exists(path.string() + ".idx") ||
         path_exists(path.string() + ".bin");
}

/// A Megatron prefix wins over a folder of the same name, which usually holds the prefix's text.
bool is_data_folder(const fs::path& path) {
  return !path_exists(path.string() + ".idx") && name_is_taken(path) && is_folder(path);
}

std::optional<SourceFile> identify(const fs::path& path) {
  const std::string name = path;
  if (path_exists(name + ".idx")) return SourceFile{FileKind::megatron, path};
  if (!path_exists(path)) return SourceFile{FileKind::llm_c, name + ".bin"};
  const fs::path prefix = path.parent_path() / path.stem();
  if (path.extension() == ".idx") return SourceFile{FileKind::megatron, prefix};
  if (path.extension() == ".bin") {
    if (path_exists(prefix.string() + ".idx")) return SourceFile{FileKind::megatron, prefix};
    return SourceFile{FileKind::llm_c, path};
  }
  if (const auto kind = text_kind(path)) return SourceFile{*kind, path};
  return {};
}

/// What the run itself writes is never its data.
void add_file(const fs::path& path, const DataOptions& options, std::vector<SourceFile>& files) {
  const std::optional<SourceFile> file = identify(path);
  const bool may_be_output = !file || path.filename().string().starts_with("metrics");
  if (may_be_output && belongs_to_run(path, options.run_dir)) return;
  if (!file) {
    if (lies_in(path, options.cache_folder)) return;
    refuse(
        "{} is not a Megatron prefix, a .bin, a .txt or a .jsonl. Rename or convert it, or name "
        "only the other files with a glob such as **/*.txt.",
        path.string());
  }
  files.push_back(*file);
}

void add_folder(const fs::path& path, const DataOptions& options, std::vector<SourceFile>& files) {
  const std::vector<fs::path> entries = visible_entries(path);
  if (entries.empty() && !lies_in(path, options.run_dir) && !lies_in(path, options.cache_folder)) {
    refuse("the folder {} is empty. Remove it, or name only the other files.", path.string());
  }
  for (const fs::path& entry : entries)
    (is_folder(entry) ? add_folder : add_file)(entry, options, files);
}

std::vector<fs::path> matches_of(const std::string& pattern) {
  if (names_data(pattern)) return {pattern};
  for (const char* suffix : {"", ".idx"}) {
    if (std::vector<fs::path> found = match_pattern(pattern + suffix); !found.empty()) return found;
  }
  refuse("no file matches {}. {}", pattern,
         path_exists(pattern + "_text_document.idx") ? "Add _text_document to the prefix."
         : pattern.find(' ') != std::string::npos
             ? "An entry is one path or glob, after an optional weight; repeat the key for more."
             : "Check the path; in a deck it is relative to the deck.");
}

SourcePaths find_source(const std::string& text, const DataOptions& options) {
  const Entry entry = split_entry(text);
  SourcePaths source{.name = std::string(entry.path), .weight = entry.weight};
  for (const std::string& pattern :
       names_data(source.name) ? std::vector{source.name} : expand_braces(source.name)) {
    for (const fs::path& path : matches_of(pattern)) {
      (is_data_folder(path) ? add_folder : add_file)(path, options, source.files);
    }
  }
  if (source.files.empty()) {
    refuse("{} holds nothing but what this run writes. Name other data, or another run.dir.",
           source.name);
  }
  std::ranges::sort(source.files, {}, &SourceFile::path);
  source.files.erase(std::unique(source.files.begin(), source.files.end()), source.files.end());
  for (SourceFile& file : source.files) file.is_last = &file == &source.files.back();
  return source;
}

std::vector<SourcePaths> find_sources(const std::vector<std::string>& entries, const char* key,
                                      const DataOptions& options) {
  std::vector<SourcePaths> sources;
  try {
    for (const std::string& entry : entries) sources.push_back(find_source(entry, options));
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("{}: {}", key, error.what()));
  }
  return sources;
}

/// Identifies a file, whichever links lead to it.
std::pair<dev_t, ino_t> inode_of(const SourceFile& file) {
  const struct stat status = File(file.content()).status();
  return {status.st_dev, status.st_ino};
}

void leave_out_validation(SourcePaths& source, const std::vector<SourcePaths>& valid) {
  const bool names_one_file = names_data(source.name) && !is_data_folder(source.name);
  if (valid.empty() || names_one_file) return;
  if (std::ranges::count(valid, source.name, &SourcePaths::name) > 0) return;
  std::set<std::pair<dev_t, ino_t>> held_out;
  for (const SourcePaths& other : valid) {
    for (const SourceFile& file : other.files) held_out.insert(inode_of(file));
  }
  for (const SourceFile& file : std::exchange(source.files, {})) {
    (held_out.contains(inode_of(file)) ? source.left_out : source.files).push_back(file);
  }
  if (source.files.empty()) {
    refuse(
        "data.train: every file of {} is in data.valid, so none is left to train on. Narrow "
        "data.valid, or give both keys the same entry if that is meant.",
        source.name);
  }
  source.files.back().is_last = true;
}

}  // namespace

std::string anchor_source(std::string_view text, const fs::path& base) {
  Entry entry = split_entry(text);
  if (entry.weight && names_data(base / unquoted(text))) entry = {.path = unquoted(text)};
  if (entry.path.empty()) refuse("the entry names no file");
  if (entry.weight && !(*entry.weight >= 0 && std::isfinite(*entry.weight))) {
    refuse("the weight {} is not a number from 0 up", entry.weight_text);
  }
  const std::string path = anchor_path(entry.path, base);
  return entry.weight ? fmt::format("{} {}", entry.weight_text, path) : path;
}

void check_source_weights(const DataOptions& options) {
  for (const auto* entries : {&options.train, &options.valid}) {
    for (const std::string& text : *entries) {
      const Entry first = split_entry(entries->front());
      const Entry entry = split_entry(text);
      if (entry.weight.has_value() == first.weight.has_value()) continue;
      refuse("only one of {} and {} has a weight. Give one to all sources, or to none.", first.path,
             entry.path);
    }
  }
  const auto is_paused = [](const std::string& text) { return split_entry(text).weight == 0; };
  if (!options.train.empty() && std::ranges::all_of(options.train, is_paused)) {
    refuse("data.train: every weight is 0. Raise one.");
  }
}

std::vector<fs::path> content_files(const std::vector<SourcePaths>& sources, bool text) {
  std::vector<fs::path> paths;
  for (const SourcePaths& source : sources) {
    for (const SourceFile& file : source.files) {
      if (file.is_text() == text) paths.push_back(file.content());
    }
  }
  return paths;
}

std::vector<SourcePaths> validation_sources(const DataOptions& options) {
  return find_sources(options.valid, "data.valid", options);
}

std::vector<SourcePaths> training_sources(const DataOptions& options) {
  std::vector<SourcePaths> sources = find_sources(options.train, "data.train", options);
  const std::vector<SourcePaths> valid = validation_sources(options);
  for (SourcePaths& source : sources) leave_out_validation(source, valid);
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
