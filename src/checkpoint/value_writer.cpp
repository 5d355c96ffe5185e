#include "checkpoint/value_writer.h"

#include <future>

#include "checkpoint/checksum.h"

namespace weft::checkpoint {
namespace {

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
  if (file_) file_->sync();
  file_.reset();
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
  const std::filesystem::path path = folder_ / shard_name(shard);
  if (file_ && file_->path() == path) return *file_;
  if (file_) file_->sync();
  return file_.emplace(path, File::Mode::write);
}

}  // namespace weft::checkpoint
