// This calls zlib and zstd directly, because the general readers pass damage on as wrong text.
// libarchive 3.6 does not verify gzip's checksum, and Boost.Iostreams 1.74 takes a truncated zstd
// file for a complete one. Neither can read what `zstd --long=31` wrote.
#include "io/decompress.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <memory>

namespace weft {
namespace {

constexpr int64_t block_bytes = 1 << 16;

[[noreturn]] void refuse_damaged(const std::filesystem::path& path, const char* fault) {
  refuse("{} is damaged ({}). Copy it again.", path.string(), fault);
}

Decompressor::Codec gzip_codec(const std::filesystem::path& path) {
  constexpr int expect_gzip_header = 16;
  const std::shared_ptr<z_stream> stream(new z_stream{}, [](z_stream* ended) {
    inflateEnd(ended);
    delete ended;
  });
  if (inflateInit2(stream.get(), MAX_WBITS + expect_gzip_header) != Z_OK) throw std::bad_alloc();
  return [stream, path](std::string_view& in, std::span<char>& out) {
    stream->next_in = reinterpret_cast<const Bytef*>(in.data());
    stream->avail_in = in.size();
    stream->next_out = reinterpret_cast<Bytef*>(out.data());
    stream->avail_out = out.size();
    const int status = inflate(stream.get(), Z_NO_FLUSH);
    in.remove_prefix(in.size() - stream->avail_in);
    out = out.last(stream->avail_out);
    if (status == Z_OK || status == Z_BUF_ERROR) return false;
    if (status == Z_STREAM_END) return inflateReset(stream.get()) == Z_OK;
    refuse_damaged(path, stream->msg != nullptr ? stream->msg : zError(status));
  };
}

Decompressor::Codec zstd_codec(const std::filesystem::path& path) {
  const std::shared_ptr<ZSTD_DCtx> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  // Public corpora are often packed with --long=31.
  ZSTD_DCtx_setParameter(context.get(), ZSTD_d_windowLogMax, 31);
  return [context, path](std::string_view& in, std::span<char>& out) {
    ZSTD_inBuffer source{in.data(), in.size(), 0};
    ZSTD_outBuffer target{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context.get(), &target, &source);
    if (ZSTD_isError(status) != 0) refuse_damaged(path, ZSTD_getErrorName(status));
    in.remove_prefix(source.pos);
    out = out.subspan(target.pos);
    return status == 0;
  };
}

}  // namespace

Decompressor::Decompressor(const std::filesystem::path& path)
    : file_(path, File::Mode::stream), stored_(block_bytes, '\0') {
  refill();
  // pzstd starts with a skippable frame.
  if (unread_.starts_with("\x28\xb5\x2f\xfd") || unread_.starts_with("\x50\x2a\x4d\x18")) {
    codec_ = zstd_codec(path);
  } else if (unread_.starts_with("\x1f\x8b")) {
    codec_ = gzip_codec(path);
  } else if (unread_.starts_with("\xfd\x37zXZ") || unread_.starts_with("PK\x03\x04") ||
             (unread_.starts_with("BZh") && unread_.find("1AY&SY") == 4)) {
    refuse("{} is packed with xz, zip or bzip2. Unpack it, or use gzip or zstd.", path.string());
  }
}

Decompressor::Decompressor(const std::filesystem::path& path, ByteRange range)
    : file_(path), stored_(block_bytes, '\0'), unread_range_(range) {}

bool Decompressor::refill() {
  if (unread_.empty() && unread_range_) {
    const int64_t count = std::min(block_bytes, unread_range_->until - unread_range_->from);
    file_.read_at(unread_range_->from, stored_.data(), count);
    unread_ = std::string_view(stored_).substr(0, count);
    stored_bytes_read_ = unread_range_->from += count;
  } else if (unread_.empty()) {
    unread_ = std::string_view(stored_).substr(0, file_.read_next(stored_.data(), block_bytes));
    stored_bytes_read_ += std::ssize(unread_);
  }
  return !unread_.empty();
}

std::string_view Decompressor::read() {
  if (!codec_) return refill() ? std::exchange(unread_, {}) : "";
  block_.resize(block_bytes);
  std::span<char> room = block_;
  while (!room.empty()) {
    const bool has_input = refill();
    if (!has_input && between_frames_) break;
    const size_t room_before = room.size();
    between_frames_ = codec_(unread_, room);
    if (!has_input && room.size() == room_before && !between_frames_) {
      refuse("{} is cut off inside its compressed data. Copy it again.", file_.path().string());
    }
  }
  return std::string_view(block_).substr(0, block_.size() - room.size());
}

}  // namespace weft
