// One entry of data.train or data.valid, as numbered samples.
#pragma once

#include <memory>
#include <span>

#include "data/held_out.h"
#include "data/masking.h"
#include "data/text_cache.h"

namespace weft {

/// Returns a batch that is all padding. By default, its length holds the longest possible sample.
Batch empty_batch(int64_t samples, const DataOptions& options, std::optional<int64_t> length = {});

/// A dataset whose files either form one token stream, cut into windows, or hold one sample per
/// row.
class Source {
 public:
  /// Keeps a reference to `options`. Up to `open_files` files stay open; the others are opened for
  /// each read.
  Source(const SourcePaths& paths, const DataOptions& options, Split split, TextCache& cache,
         int64_t open_files);

  const std::string& name() const { return name_; }
  bool is_stream() const { return kind_ == RowKind::document; }
  bool is_multiple_choice() const { return kind_ == RowKind::choices; }
  int64_t samples() const { return samples_; }
  int64_t tokens() const { return tokens_; }
  RowCounts counts() const;
  std::string fingerprint() const;
  void add_notes(std::vector<std::string>& notes) const;

  /// The tokens of all of a sample's sequences, or a few more. It takes at most one small read.
  int64_t length(int64_t sample) const;
  /// Use it in place of read() if the source is multiple choice.
  Choices read_choices(int64_t sample) const;
  /// Fills a row of an empty batch. In the masked task, each `mask_number` gives another mask.
  void read(int64_t sample, int64_t mask_number, Batch& batch, int64_t row) const;
  /// Refuses a token outside the vocabulary. It checks all tokenised text, and about `budget` ids
  /// of the token files.
  void check_ids(int64_t budget) const;

 private:
  struct Part {
    TokenFile tokens;
    std::optional<CacheHeader> cached;
    std::shared_ptr<const File> kept_open;
    int64_t first = 0;  ///< The number of tokens, or of rows, in the parts before this one.
    int64_t count = 0;

    std::shared_ptr<const File> open() const;
  };

  Part open_part(FileGroup files, TextCache& cache) const;
  void count_samples(bool keeps_tail);
  void hold_out();
  /// Returns a sample's index among all that the files hold.
  int64_t stored_index(int64_t sample) const;
  const Part& part_at(int64_t position) const;
  void read_window(int64_t sample, Batch& batch, int64_t row) const;
  Sample read_sample(int64_t sample) const;
  void read_row(int64_t sample, Batch& batch, int64_t row) const;

  const DataOptions& options_;
  std::string name_;
  std::vector<SourceFile> left_out_;
  std::string folder_note_;
  bool is_held_out_;
  HeldOut held_out_;
  std::vector<Part> parts_;
  std::optional<Masking> masking_;
  RowKind kind_ = RowKind::document;
  int64_t tokens_ = 0;
  int64_t samples_ = 0;
};

std::vector<Source> open_sources(const std::vector<SourcePaths>& paths, const DataOptions& options,
                                 Split split, TextCache& cache);

}  // namespace weft
