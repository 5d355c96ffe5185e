#include "io/decompress.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <span>

namespace weft {

class Decompressor::Codec {
 public:
  Codec() = default;
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  virtual ~Codec() = default;

  /// Shortens both ranges by what it used. Returns null, or what is wrong with the data.
  virtual const char* run(std::string_view& in, std::span<char>& out) = 0;
  bool between_frames = false;
};

namespace {

constexpr size_t piece_bytes = 1 << 18;

class Gzip : public Decompressor::Codec {
 public:
  Gzip() {
    constexpr int expect_gzip_header = 16;
    if (inflateInit2(&stream_, MAX_WBITS + expect_gzip_header) != Z_OK) fail("cannot start zlib");
  }
  ~Gzip() override { inflateEnd(&stream_); }

  const char* run(std::string_view& in, std::span<char>& out) override {
    if (between_frames) inflateReset(&stream_);
    stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
    stream_.avail_in = in.size();
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    in.remove_prefix(in.size() - stream_.avail_in);
    out = out.last(stream_.avail_out);
    between_frames = status == Z_STREAM_END;
    if (status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR) return nullptr;
    return stream_.msg != nullptr ? stream_.msg : zError(status);
  }

 private:
  z_stream stream_{};
};

class Zstd : public Decompressor::Codec {
 public:
  Zstd() : context_(ZSTD_createDCtx()) {
    if (context_ == nullptr) fail("cannot start zstd");
    // Public corpora are often packed with --long=31.
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, 31);
  }
  ~Zstd() override { ZSTD_freeDCtx(context_); }

  const char* run(std::string_view& in, std::span<char>& out) override {
    ZSTD_inBuffer source{in.data(), in.size(), 0};
    ZSTD_outBuffer target{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context_, &target, &source);
    in.remove_prefix(source.pos);
    out = out.subspan(target.pos);
    between_frames = status == 0;
    return ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : nullptr;
  }

 private:
  ZSTD_DCtx* context_;
};

}  // namespace

Decompressor::Decompressor(const std::filesystem::path& path)
    : file_(path, File::Mode::stream), buffer_(piece_bytes, '\0') {
  refill();
  // pzstd starts with a skippable frame.
  if (unread_.starts_with("\x28\xb5\x2f\xfd") || unread_.starts_with("\x50\x2a\x4d\x18")) {
    codec_ = std::make_unique<Zstd>();
  } else if (unread_.starts_with("\x1f\x8b")) {
    codec_ = std::make_unique<Gzip>();
  } else if (unread_.starts_with("\xfd\x37zXZ") || unread_.starts_with("PK\x03\x04") ||
             (unread_.starts_with("BZh") && unread_.find("1AY&SY") == 4)) {
    refuse("{} is packed with xz, zip or bzip2. Unpack it, or use gzip or zstd.", path.string());
  }
}

Decompressor::~Decompressor() = default;

bool Decompressor::refill() {
  if (unread_.empty()) {
    unread_ = {buffer_.data(), static_cast<size_t>(file_.read_next(buffer_.data(), piece_bytes))};
    stored_bytes_read_ += std::ssize(unread_);
  }
  return !unread_.empty();
}

bool Decompressor::read(std::string& out) {
  if (!codec_) {
    if (!refill()) return false;
    out += std::exchange(unread_, {});
    return true;
  }
  out.resize(out.size() + piece_bytes);
  std::span<char> room = std::span(out).last(piece_bytes);
  while (!room.empty()) {
    const bool has_input = refill();
    if (!has_input && codec_->between_frames) break;
    const size_t room_before = room.size();
    if (const char* fault = codec_->run(unread_, room)) {
      refuse("{} is damaged ({}). Copy it again.", file_.path().string(), fault);
    }
    if (!has_input && room.size() == room_before && !codec_->between_frames) {
      refuse("{} is cut off inside its compressed data. Copy it again.", file_.path().string());
    }
  }
  const size_t unused = room.size();
  out.resize(out.size() - unused);
  return unused < piece_bytes;
}

}  // namespace weft
