#include "io/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>

#include "base/units.h"
#include "io/utf8.h"

namespace weft {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

}  // namespace

/// Converts the blocks of a file to UTF-8, from the encoding that its byte-order mark names.
class TextDecoder {
 public:
  TextDecoder(std::string name, Cleaning cleaning) : name_(std::move(name)), cleaning_(cleaning) {}

  void append(std::string_view bytes, std::string& out) {
    const bool first = !std::exchange(started_, true);
    if (first) choose_converter(bytes);
    if (converter_) bytes = convert(bytes);
    if (cleaning_ == Cleaning::none) {
      out += bytes;
      return;
    }
    while (first && bytes.starts_with(utf8_mark)) bytes.remove_prefix(utf8_mark.size());
    if (first && bytes.substr(0, 256).find('\0') != std::string_view::npos) {
      refuse(
          "{} has zero bytes, so it is not text, or is UTF-16 without a byte-order mark. Save it "
          "as UTF-8.",
          name_);
    }
    while (!bytes.empty()) {
      if (std::exchange(after_return_, false) && bytes[0] == '\n') bytes.remove_prefix(1);
      const size_t end = bytes.find('\r');
      out += bytes.substr(0, end);
      if (end == std::string_view::npos) break;
      out += '\n';
      after_return_ = true;
      bytes.remove_prefix(end + 1);
    }
  }

  bool converts() const { return encoding_ != nullptr; }

  void finish() const {
    if (!pending_.empty()) refuse_broken();
  }

 private:
  void choose_converter(std::string_view start) {
    if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) encoding_ = "UTF-16";
    if (start.starts_with("\xFF\xFE\0\0"sv) || start.starts_with("\0\0\xFE\xFF"sv)) {
      encoding_ = "UTF-32";
    }
    if (encoding_ == nullptr) return;
    iconv_t converter = iconv_open("UTF-8", encoding_);
    if (reinterpret_cast<intptr_t>(converter) == -1) {
      refuse("{} is {}, which this system's iconv lacks. Save it as UTF-8.", name_, encoding_);
    }
    converter_.reset(converter, iconv_close);
  }

  /// The bytes of an incomplete last character are kept for the next block.
  std::string_view convert(std::string_view bytes) {
    pending_ += bytes;
    converted_.resize(2 * pending_.size());
    char* in = pending_.data();
    char* out = converted_.data();
    size_t unread = pending_.size();
    size_t room = converted_.size();
    const bool broken = iconv(converter_.get(), &in, &unread, &out, &room) != 0 && errno == EILSEQ;
    converted_.resize(converted_.size() - room);
    pending_.erase(0, pending_.size() - unread);
    line_ += std::ranges::count(converted_, '\n');
    if (broken) refuse_broken();
    return converted_;
  }

  [[noreturn]] void refuse_broken() const {
    refuse("{}:{}: half a {} character. Save the file as UTF-8.", name_, line_, encoding_);
  }

  std::string name_;
  Cleaning cleaning_;
  const char* encoding_ = nullptr;
  std::shared_ptr<void> converter_;
  std::string pending_;
  std::string converted_;
  int64_t line_ = 1;
  bool started_ = false;
  bool after_return_ = false;
};

std::string read_file_bytes(const std::filesystem::path& file, int64_t max_bytes) {
  Decompressor reader(file);
  std::string bytes;
  for (std::string_view block; !(block = reader.read()).empty();) {
    bytes += block;
    if (std::ssize(bytes) > max_bytes) {
      refuse("{} is larger than {}, the limit for such a file. Is it the right one?", file.string(),
             format_bytes(max_bytes));
    }
  }
  return bytes;
}

std::string decode_text(std::string_view bytes, const std::string& name) {
  TextDecoder decoder(name, Cleaning::marks_and_line_ends);
  std::string text;
  decoder.append(bytes, text);
  decoder.finish();
  require_utf8(text, name, 1);
  if (text.find('\0') != std::string::npos) refuse("{} is not text: it holds zero bytes.", name);
  return text;
}

std::string read_text_file(const std::filesystem::path& file, int64_t max_bytes) {
  return decode_text(read_file_bytes(file, max_bytes), file.string());
}

TextReader::TextReader(const std::filesystem::path& file, Cleaning cleaning)
    : stored_(file), decoder_(std::make_unique<TextDecoder>(file, cleaning)) {}
TextReader::TextReader(const std::filesystem::path& file, ByteRange range)
    : stored_(file, range),
      decoder_(std::make_unique<TextDecoder>(file, Cleaning::marks_and_line_ends)) {}
TextReader::~TextReader() = default;

bool TextReader::read(std::string& out) {
  const std::string_view block = stored_.read();
  block.empty() ? decoder_->finish() : decoder_->append(block, out);
  return !block.empty();
}

bool TextReader::is_plain_file() const { return stored_.is_plain_file() && !decoder_->converts(); }

}  // namespace weft
