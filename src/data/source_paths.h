// Resolves the entries of data.train and data.valid to files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

enum class FileKind { megatron, llm_c, text, json_lines };

struct SourceFile {
  FileKind kind = FileKind::text;
  std::filesystem::path path;  ///< For Megatron files, the prefix.
  bool is_last = true;         ///< Whether it is the last file of its source.

  bool is_text() const { return kind == FileKind::text || kind == FileKind::json_lines; }
  /// Returns the file that holds the text or the tokens.
  std::filesystem::path content() const {
    return kind == FileKind::megatron ? std::filesystem::path(path) += ".bin" : path;
  }
  bool operator==(const SourceFile&) const = default;
};

/// One entry. A glob or a folder is one source, with its files in the order of their names.
struct SourcePaths {
  std::string name;
  std::optional<double> weight;
  std::vector<SourceFile> files;
  std::vector<SourceFile> left_out;  ///< Files that the entry matches, but data.valid has too.
};

/// Both refuse any part of an entry that yields nothing or cannot be read. A glob or a folder of
/// data.train leaves out the files of data.valid, unless the very same entry is in data.valid.
std::vector<SourcePaths> training_sources(const DataOptions& options);
std::vector<SourcePaths> validation_sources(const DataOptions& options);

/// Returns content() of either the text files or the token files of the sources.
std::vector<std::filesystem::path> content_files(const std::vector<SourcePaths>& sources,
                                                 bool text);

/// Recognises text by its extension before any .gz or .zst: .txt, or .jsonl, .ndjson and .json.
std::optional<FileKind> text_kind(const std::filesystem::path& path);

}  // namespace weft
