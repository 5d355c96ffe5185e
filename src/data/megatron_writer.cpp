#include "data/megatron_writer.h"

#include <algorithm>

namespace weft {

MegatronWriter::MegatronWriter(const std::filesystem::path& prefix, TokenType type,
                               int64_t max_sequence)
    : index_path_(prefix.string() + ".idx"),
      type_(type),
      max_sequence_(max_sequence),
      bin_(prefix.string() + ".bin"),
      index_(index_path_) {
  index_.append(std::string(megatron_header_bytes, '\0'));
}

void MegatronWriter::append(std::span<const int32_t> ids) {
  bin_.append(pack_tokens(ids, type_));
  open_tokens_ += std::ssize(ids);
}

void MegatronWriter::end_document() {
  for (; open_tokens_ > max_sequence_; open_tokens_ -= max_sequence_) {
    add_sequence(max_sequence_);
    continued_.push_back(sequences_);
  }
  add_sequence(std::exchange(open_tokens_, 0));
}

void MegatronWriter::add_sequence(int64_t length) {
  const auto stored = narrow<int32_t>(length);
  index_.append(bytes_of(&stored));
  ++sequences_;
}

void MegatronWriter::append_offsets() {
  constexpr int64_t block = 1 << 16;
  int64_t offset = 0;
  for (int64_t first = 0; first < sequences_; first += block) {
    std::vector<int32_t> lengths(std::min(block, sequences_ - first));
    index_.read_back(megatron_header_bytes + 4 * first, lengths.data(), 4 * std::ssize(lengths));
    for (int32_t length : lengths) {
      index_.append(bytes_of(&offset));
      offset += length * size_of(type_);
    }
  }
}

void MegatronWriter::publish() {
  append_offsets();
  for (int64_t sequence = 0; sequence <= sequences_; ++sequence) {
    if (!std::ranges::binary_search(continued_, sequence)) index_.append(bytes_of(&sequence));
  }
  const uint64_t version = 1;
  const int64_t document_bounds = documents() + 1;
  std::string header(megatron_magic);
  header.append(bytes_of(&version)).append(bytes_of(&type_));
  header.append(bytes_of(&sequences_)).append(bytes_of(&document_bounds));
  index_.overwrite(0, header);
  bin_.seal();
  index_.seal();
  // An old index must never describe the new tokens.
  std::error_code ignored;
  std::filesystem::remove(index_path_, ignored);
  bin_.publish();
  index_.publish();
}

}  // namespace weft
