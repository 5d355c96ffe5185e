// From the entries of data.train and data.valid to files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace weft {

enum class FileKind { megatron, llm_c, text, json_lines };

struct SourceFile {
  FileKind kind = FileKind::text;
  std::filesystem::path path;  ///< For Megatron files, the prefix.
  bool is_last = true;         ///< Of its source.

  bool is_text() const { return kind == FileKind::text || kind == FileKind::json_lines; }
  bool operator==(const SourceFile&) const = default;
};

/// One entry. A glob is one source, with its files in the order of their names.
struct SourcePaths {
  std::string name;
  std::optional<double> weight;
  std::vector<SourceFile> files;
};

/// `key` is "data.train" or "data.valid", for messages.
std::vector<SourcePaths> find_sources(const std::vector<std::string>& entries,
                                      const std::string& key);

/// By the name, without any .gz or .zst: .txt; .jsonl, .ndjson or .json.
std::optional<FileKind> text_kind(const std::filesystem::path& path);

}  // namespace weft
