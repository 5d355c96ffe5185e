#pragma once

#include <span>
#include <vector>

#include "data/token_file.h"
#include "io/atomic_file.h"

namespace weft {

/// Writes Megatron-LM's PREFIX.bin and PREFIX.idx in constant memory. A document is one sequence,
/// or several if it has more tokens than the index's int32 lengths can count.
class MegatronWriter {
 public:
  MegatronWriter(const std::filesystem::path& prefix, TokenType type,
                 int64_t max_sequence = INT32_MAX);

  void append(std::span<const int32_t> ids);
  void end_document();
  /// Existing files with this prefix stay untouched until this call.
  void publish();

  int64_t tokens() const { return bin_.size() / size_of(type_); }
  int64_t documents() const { return sequences_ - std::ssize(continued_); }

 private:
  void add_sequence(int64_t length);
  void append_offsets();

  std::filesystem::path index_path_;
  TokenType type_;
  int64_t max_sequence_;
  AtomicFile bin_;
  AtomicFile index_;
  int64_t open_tokens_ = 0;
  int64_t sequences_ = 0;
  std::vector<int64_t> continued_;  ///< The sequences that continue a document.
};

}  // namespace weft
