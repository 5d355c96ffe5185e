#include "data/cache_file.h"

#include <algorithm>
#include <array>

#include "io/shared_storage.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

[[noreturn]] void refuse_damaged_cache(const TokenFile& values) {
  refuse("the cache {} is damaged. Remove it.", values.path.string());
}

/// Returns where a row's values begin and end.
std::array<int64_t, 2> bounds_of_row(const File& file, const TokenFile& values, int64_t row) {
  const int64_t ends = values.first_byte + 4 * values.count;
  std::array<int64_t, 2> bounds{};
  if (row == 0) {
    bounds[1] = file.read_at<int64_t>(ends);
  } else {
    file.read_at(ends + 8 * (row - 1), bounds.data(), sizeof bounds);
  }
  if (bounds[0] < 0 || bounds[1] <= bounds[0] || bounds[1] > values.count) {
    refuse_damaged_cache(values);
  }
  return bounds;
}

}  // namespace

CacheWriter::CacheWriter(const fs::path& path, const RowFormat& format, TokenType type)
    : file_(path), type_(type) {
  header_.kind = format.kind;
  header_.end_token = format.end_token.value_or(-1);
  header_.token_type = static_cast<int64_t>(type);
  file_.append(bytes_of(&header_));
}

void CacheWriter::append(const EncodedChunk& chunk) {
  const std::string packed = pack_tokens(chunk.values, type_);
  file_.append(packed);
  digest_.add_bytes(packed);
  if (header_.kind != RowKind::document) {
    for (size_t end : chunk.ends) ends_.push_back(header_.values + static_cast<int64_t>(end));
  }
  header_.values += std::ssize(chunk.values);
  header_.rows += std::ssize(chunk.ends);
  header_.counts += chunk.counts;
  if (!chunk.ends.empty()) header_.ends_with_separator = chunk.ends_with_separator ? 1 : 0;
}

void CacheWriter::publish() {
  file_.append(bytes_of(ends_.data(), ends_.size()));
  header_.digest = digest_.value();
  file_.overwrite(0, bytes_of(&header_));
  file_.publish();
}

std::optional<CachedText> open_cache(const fs::path& path, const std::string& name,
                                     bool refreshes) {
  if (refreshes && !path_exists(path)) refresh_names(path);
  if (!path_exists(path)) return {};
  const File file(path);
  constexpr int64_t header_bytes = sizeof(CacheHeader);
  if (file.size() < header_bytes) return {};
  const auto header = file.read_at<CacheHeader>(0);
  if (std::max<uint64_t>(header.values, header.rows) > uint64_t{1} << 56) return {};
  const auto type = static_cast<TokenType>(header.token_type);
  const int64_t ends = header.kind == RowKind::document ? 0 : header.rows;
  if (file.size() != header_bytes + header.values * size_of(type) + 8 * ends) return {};
  return CachedText{{path, name, type, header_bytes, header.values}, header};
}

void join_caches(std::span<const CachedText> pieces, const fs::path& path,
                 const std::function<void()>& between_blocks) {
  constexpr int64_t block_bytes = 1 << 20;
  const CacheHeader& first = pieces[0].header;
  CacheHeader header{first.kind, first.end_token, first.token_type};
  AtomicFile file(path);
  file.append(bytes_of(&header));
  Digest digest;
  std::string block;
  for (const auto& [values, own] : pieces) {
    const File piece(values.path);
    const int64_t bytes = values.count * size_of(values.type);
    for (int64_t at = 0; at < bytes; at += block_bytes) {
      between_blocks();
      block.resize(std::min(block_bytes, bytes - at));
      piece.read_at(values.first_byte + at, block.data(), std::ssize(block));
      digest.add_bytes(block);
      file.append(block);
    }
  }
  for (const auto& [values, own] : pieces) {
    if (header.kind != RowKind::document) {
      std::vector<int64_t> ends(own.rows);
      File(values.path).read_at(values.first_byte + 4 * values.count, ends.data(), 8 * own.rows);
      for (int64_t& end : ends) end += header.values;
      file.append(bytes_of(ends.data(), ends.size()));
    }
    header.values += own.values;
    header.rows += own.rows;
    header.counts += own.counts;
    if (own.rows > 0) header.ends_with_separator = own.ends_with_separator;
  }
  header.digest = digest.value();
  file.overwrite(0, bytes_of(&header));
  file.publish();
}

int64_t cached_sample_tokens(const File& file, const TokenFile& values, RowKind kind, int64_t row) {
  const auto [begin, end] = bounds_of_row(file, values, row);
  return stored_tokens(end - begin, kind);
}

Sample read_cached_sample(const File& file, const TokenFile& values, RowKind kind, int64_t row) {
  const auto [begin, end] = bounds_of_row(file, values, row);
  std::vector<int32_t> stored(end - begin);
  file.read_at(values.first_byte + 4 * begin, stored.data(), 4 * std::ssize(stored));
  Sample sample = parse_stored(stored, kind);
  if (sample.sequences.empty()) refuse_damaged_cache(values);
  return sample;
}

}  // namespace weft
