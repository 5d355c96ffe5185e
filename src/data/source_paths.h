// Resolves the entries of data.train and data.valid to files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

/// `json` is JSON Lines or a JSON array, and a `table` is Parquet, Arrow or CSV.
enum class FileKind { megatron, llm_c, text, json, table, npy };

struct SourceFile {
  FileKind kind = FileKind::text;
  std::filesystem::path path;  ///< For Megatron files, the prefix.
  bool is_last = true;         ///< Whether it is the last file of its source.

  bool has_rows() const { return kind == FileKind::json || kind == FileKind::table; }
  bool is_text() const { return kind == FileKind::text || has_rows(); }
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
  std::string note;                  ///< For the log: which files of a folder were chosen.
  bool is_held_out = false;          ///< It is the part of a training source that is validated on.
};

struct FoundSources {
  std::vector<SourcePaths> train;
  std::vector<SourcePaths> valid;
};

/// Both refuse any part of an entry that yields nothing or cannot be read. A glob or a folder of
/// data.train leaves out the files of data.valid, unless the very same entry is in data.valid.
std::vector<SourcePaths> training_sources(const DataOptions& options);
/// With data.valid-fraction, the training sources follow those of data.valid.
std::vector<SourcePaths> validation_sources(const DataOptions& options);

/// These let one rank look for the files, and send them to the others. Without `for_training`,
/// data.train is looked at only if validation needs it.
std::string describe_found_sources(const DataOptions& options, bool for_training);
std::shared_ptr<const FoundSources> parse_found_sources(const std::string& text);

/// Returns content() of either the text files or the token files of the sources.
std::vector<std::filesystem::path> content_files(const std::vector<SourcePaths>& sources,
                                                 bool text);

/// Recognises text and rows by the extension, before any .gz or .zst.
std::optional<FileKind> text_kind(const std::filesystem::path& path);

}  // namespace weft
