#include "data/source_paths.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "base/words.h"
#include "data/dataset_folder.h"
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
  if (path.extension() == ".npy") return SourceFile{FileKind::npy, path};
  if (const auto kind = text_kind(path)) return SourceFile{*kind, path};
  return {};
}

/// What the run itself writes is never its data.
bool is_run_output(const fs::path& path, const DataOptions& options) {
  const bool is_data = identify(path).has_value();
  const std::string name = path.filename();
  const bool may_be_output =
      !is_data || name.starts_with("metrics") || name == "reference-scores.bin";
  return (may_be_output && belongs_to_run(path, options.run_dir)) ||
         (!is_data && lies_in(path, options.cache_folder));
}

SourceFile data_file(const fs::path& path) {
  if (const std::optional<SourceFile> file = identify(path)) return *file;
  refuse(
      "{} is not a Megatron prefix, or a .bin, .npy, .txt, .jsonl, .json, .parquet, .arrow or .csv "
      "file. Rename or convert it, or name only the other files with a glob such as **/*.txt.",
      path.string());
}

void list_folder(const fs::path& path, const DataOptions& options, std::vector<fs::path>& files) {
  const std::vector<fs::path> entries = visible_entries(path);
  if (entries.empty() && !lies_in(path, options.run_dir) && !lies_in(path, options.cache_folder)) {
    refuse("the folder {} is empty. Remove it, or name only the other files.", path.string());
  }
  for (const fs::path& entry : entries) {
    is_folder(entry) ? list_folder(entry, options, files) : files.push_back(entry);
  }
}

void add_match(const fs::path& path, const DataOptions& options, Split split, SourcePaths& source) {
  std::vector<fs::path> files;
  const bool is_whole_folder = is_data_folder(path);
  is_whole_folder ? list_folder(path, options, files) : files.push_back(path);
  std::erase_if(files, [&](const fs::path& file) { return is_run_output(file, options); });
  const std::string note = is_whole_folder ? choose_split(path, split, files) : "";
  if (source.note.empty()) source.note = note;
  for (const fs::path& file : files) source.files.push_back(data_file(file));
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

SourcePaths find_source(const std::string& text, const DataOptions& options, Split split) {
  const Entry entry = split_entry(text);
  SourcePaths source{.name = std::string(entry.path), .weight = entry.weight};
  for (const std::string& pattern :
       names_data(source.name) ? std::vector{source.name} : expand_braces(source.name)) {
    for (const fs::path& path : matches_of(pattern)) add_match(path, options, split, source);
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

std::vector<SourcePaths> find_sources(const DataOptions& options, Split split) {
  const char* key = split == Split::train ? "data.train" : "data.valid";
  std::vector<SourcePaths> sources;
  try {
    for (const std::string& entry : split == Split::train ? options.train : options.valid) {
      sources.push_back(find_source(entry, options, split));
    }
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

FoundSources find_all_sources(const DataOptions& options, bool for_training) {
  FoundSources found;
  if (for_training || options.valid_fraction > 0) found.train = find_sources(options, Split::train);
  found.valid = find_sources(options, Split::valid);
  for (SourcePaths& source : found.train) leave_out_validation(source, found.valid);
  if (options.valid_fraction == 0) return found;
  for (const SourcePaths& source : found.train) {
    found.valid.push_back(
        {.name = source.name + " (held out)", .files = source.files, .is_held_out = true});
  }
  return found;
}

/// Each string ends with a zero byte, which no path can hold.
std::string spell_sources(const std::vector<SourcePaths>& sources) {
  std::string text = fmt::format("{} ", sources.size());
  for (const SourcePaths& source : sources) {
    text += fmt::format("{} {:d} {} {} ", source.weight.value_or(-1), source.is_held_out,
                        source.files.size(), source.left_out.size());
    text += source.name + '\0' + source.note + '\0';
    for (const auto* files : {&source.files, &source.left_out}) {
      for (const SourceFile& file : *files) {
        text += fmt::format("{} {:d} ", static_cast<int>(file.kind), file.is_last);
        text += file.path.native() + '\0';
      }
    }
  }
  return text;
}

std::vector<SourcePaths> read_spelled_sources(std::istream& text) {
  size_t count = 0;
  text >> count;
  std::vector<SourcePaths> sources(count);
  for (SourcePaths& source : sources) {
    double weight = 0;
    text >> weight >> source.is_held_out >> count;
    if (weight >= 0) source.weight = weight;
    source.files.resize(count);
    text >> count;
    source.left_out.resize(count);
    std::getline(std::getline(text.ignore(), source.name, '\0'), source.note, '\0');
    for (auto* files : {&source.files, &source.left_out}) {
      for (SourceFile& file : *files) {
        int kind = 0;
        std::string path;
        std::getline((text >> kind >> file.is_last).ignore(), path, '\0');
        file.kind = static_cast<FileKind>(kind);
        file.path = path;
      }
    }
  }
  return sources;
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
  return options.found ? options.found->valid : find_all_sources(options, false).valid;
}

std::vector<SourcePaths> training_sources(const DataOptions& options) {
  return options.found ? options.found->train : find_all_sources(options, true).train;
}

std::string describe_found_sources(const DataOptions& options, bool for_training) {
  const FoundSources found = find_all_sources(options, for_training);
  return spell_sources(found.train) + spell_sources(found.valid);
}

std::shared_ptr<const FoundSources> parse_found_sources(const std::string& text) {
  std::istringstream stream(text);
  auto found = std::make_shared<FoundSources>();
  found->train = read_spelled_sources(stream);
  found->valid = read_spelled_sources(stream);
  return found;
}

std::optional<FileKind> text_kind(const fs::path& path) {
  fs::path name = folded(path.filename().string());
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd") {
    name = name.stem();
  }
  const fs::path extension = name.extension();
  if (extension == ".txt") return FileKind::text;
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    return FileKind::json;
  }
  if (extension == ".csv" || extension == ".tsv" || extension == ".parquet" ||
      extension == ".arrow" || extension == ".feather") {
    return FileKind::table;
  }
  return {};
}

}  // namespace weft
