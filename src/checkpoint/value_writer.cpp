#include "checkpoint/value_writer.h"

#include <future>

#include "checkpoint/checksum.h"

namespace weft::checkpoint {
namespace {

constexpr size_t most_open_files = 64;
/// A range of at least this size gets a thread for its checksum, and starts its writeback at once.
constexpr int64_t long_range_bytes = int64_t{512} << 10;

}  // namespace

ValueWriter::ValueWriter(std::filesystem::path folder, const Index& index)
    : folder_(std::move(folder)), index_(index), checksum_terms_(index.layout.blocks().count()) {}

void ValueWriter::write(Range range, const float* values) {
  const bool is_long = range.count * value_bytes >= long_range_bytes;
  // On a fast disk the checksum takes half as long as the write, so the two overlap.
  std::future<void> checksums = std::async(is_long ? std::launch::async : std::launch::deferred,
                                           [&] { add_checksum_terms(range, values); });
  index_.layout.shards().split(range, [&](int64_t shard, Range part) {
    const std::string_view bytes = bytes_of(values + (part.first - range.first), part.count);
    const int64_t offset = index_.byte_offset(shard, part.first);
    File& file = file_of(shard);
    file.write(offset, bytes);
    if (is_long) file.start_writeback(offset, std::ssize(bytes));
  });
  checksums.get();
}

std::vector<uint32_t> ValueWriter::finish() {
  sync_and_close();
  return std::move(checksum_terms_);
}

void ValueWriter::add_checksum_terms(Range range, const float* values) {
  const Partition& blocks = index_.layout.blocks();
  blocks.split(range, [&](int64_t block, Range part) {
    checksum_terms_[block] ^=
        checksum_term(bytes_of(values + (part.first - range.first), part.count),
                      (blocks.part(block).end() - part.end()) * value_bytes);
  });
}

File& ValueWriter::file_of(int64_t shard) {
  if (const auto open = files_.find(shard); open != files_.end()) return open->second;
  if (files_.size() == most_open_files) sync_and_close();
  return files_.try_emplace(shard, folder_ / shard_name(shard), File::Mode::write).first->second;
}

void ValueWriter::sync_and_close() {
  for (auto& [shard, file] : files_) file.start_writeback(0, file.size());
  for (auto& [shard, file] : files_) file.sync();
  files_.clear();
}

}  // namespace weft::checkpoint
