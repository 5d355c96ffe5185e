// Tokenises the files that the cache lacks, with all ranks sharing the work.
//
// A group of files is cut into pieces by stored bytes, and the ranks take the pieces in turn. Each
// finished piece is a file in the cache, so a preparation that is killed goes on where it was, on
// any number of ranks. One rank then joins a group's pieces into its cache file.
#pragma once

#include "data/prepare.h"
#include "data/text_cache.h"
#include "io/output_path.h"

namespace weft {

class CacheBuilder {
 public:
  /// Keeps references to its arguments.
  CacheBuilder(const DataOptions& options, const PrepareOptions& how, TextCache& cache)
      : options_(options), how_(how), cache_(cache) {}

  /// Collective. All ranks pass the same groups. After a refusal, it leaves no piece of the groups
  /// that it was working on.
  void build(const std::vector<FileGroup>& groups);
  /// On rank 0, removes all that build() has made, if it also had to make the cache's folder.
  void remove_new_cache();

 private:
  struct Task {
    size_t group = 0;
    int64_t piece = 0;  ///< It is -1 if only the joining is left.
    int64_t pieces = 1;
  };

  struct Target {
    std::shared_ptr<const RowFormat> format;
    std::filesystem::path path;
    std::vector<int64_t> starts;  ///< The offset of each file in the group, and then the end.
    int64_t piece_bytes = 0;

    int64_t pieces() const;
    std::filesystem::path piece_path(int64_t piece) const;
  };

  std::string plan();
  const Target& target_of(size_t group);
  void tokenise(std::span<const Task> tasks, CorpusEncoder& encoder);
  void add_piece(const Task& task, CorpusEncoder& encoder);
  void join(size_t group);
  void remove_pieces(size_t group);
  void require_unchanged(size_t group) const;
  void heed_stop() const;

  const DataOptions& options_;
  const PrepareOptions& how_;
  TextCache& cache_;
  std::vector<FileGroup> groups_;
  std::map<size_t, Target> targets_;
  std::optional<NewFolders> folders_;
};

}  // namespace weft
