#include "checkpoint/value_writer.h"

#include <future>

#include "checkpoint/checksum.h"

namespace weft::checkpoint {
namespace {

constexpr size_t most_open_files = 64;
// Shorter pieces are not worth a thread, and may share their pages with another rank's, which an
// early writeback would send twice.
constexpr size_t long_piece_bytes = size_t{512} << 10;

}  // namespace

ValueWriter::ValueWriter(std::filesystem::path folder, const Index& index,
                         const std::atomic<bool>& cancelled)
    : folder_(std::move(folder)),
      index_(index),
      cancelled_(cancelled),
      checksum_terms_(index.layout.blocks().count()) {}

void ValueWriter::write(const Segment& segment) {
  const Partition& blocks = index_.layout.blocks();
  const auto write_run = [&](Range run, const float* run_values) {
    blocks.split(run, [&](int64_t block, Range piece) {
      if (cancelled_) fail("the save was abandoned");
      const float* values = run_values + (piece.first - run.first);
      const int64_t bytes_after = (blocks.part(block).end() - piece.end()) * value_bytes;
      const std::string_view bytes = bytes_of(values, piece.count);
      // On a fast disk the checksum takes half as long as the write, so the two overlap.
      const auto when =
          bytes.size() >= long_piece_bytes ? std::launch::async : std::launch::deferred;
      std::future<uint32_t> term = std::async(when, checksum_term, bytes, bytes_after);
      store(piece, values);
      checksum_terms_[block] ^= term.get();
    });
  };
  index_.layout.for_each_run(segment.tensor.name, segment.box, segment.values, write_run);
}

std::vector<uint32_t> ValueWriter::finish() {
  sync_and_close();
  return std::move(checksum_terms_);
}

void ValueWriter::store(Range range, const float* values) {
  index_.layout.shards().split(range, [&](int64_t shard, Range piece) {
    const std::string_view bytes = bytes_of(values + (piece.first - range.first), piece.count);
    const int64_t offset = index_.byte_offset(shard, piece.first);
    File& file = file_of(shard);
    file.write(offset, bytes);
    if (bytes.size() >= long_piece_bytes) file.start_writeback(offset, std::ssize(bytes));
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
