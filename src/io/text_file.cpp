#include "io/text_file.h"

#include <algorithm>

#include "base/units.h"
#include "io/decompress.h"
#include "io/utf8.h"

namespace weft {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";

/// Turns the pieces of a file into UTF-8, if its first piece shows it to be UTF-16.
class Transcoder {
 public:
  explicit Transcoder(std::string name) : name_(std::move(name)) {}

  void append(std::string_view bytes, std::string& out) {
    if (!std::exchange(started_, true)) detect(bytes);
    if (!utf16_) {
      out += bytes;
      return;
    }
    pending_ += bytes;
    size_t at = 0;
    for (; at + 2 <= pending_.size(); at += 2) {
      char32_t character = unit(at);
      if ((character & 0xF800) == 0xD800) {
        if (at + 4 > pending_.size()) break;
        if (character >= 0xDC00 || (unit(at + 2) & 0xFC00) != 0xDC00) refuse_broken();
        at += 2;
        character = 0x10000 + ((character & 0x3FF) << 10 | (unit(at) & 0x3FF));
      }
      line_ += character == '\n' ? 1 : 0;
      append_character(character, out);
    }
    pending_.erase(0, at);
  }

  void finish() const {
    if (!pending_.empty()) refuse_broken();
  }

 private:
  void detect(std::string_view& bytes) {
    if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
      refuse("{} is UTF-32. Save it as UTF-8.", name_);
    }
    if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
      utf16_ = true;
      big_endian_ = bytes[0] == '\xFE';
      bytes.remove_prefix(2);
      return;
    }
    // Without a mark, UTF-16 shows as a zero in every other byte.
    const size_t units = std::min<size_t>(bytes.size() / 2, 256);
    std::array<size_t, 2> zeros{};
    for (size_t i = 0; i < 2 * units; ++i) zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
    big_endian_ = zeros[0] > zeros[1];
    const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
    utf16_ = units >= 2 && 2 * more > units && 2 * fewer < more;
  }

  char32_t unit(size_t at) const {
    const auto first = static_cast<unsigned char>(pending_[at]);
    const auto second = static_cast<unsigned char>(pending_[at + 1]);
    return big_endian_ ? first << 8 | second : second << 8 | first;
  }

  [[noreturn]] void refuse_broken() const {
    refuse("{}:{}: half a UTF-16 character. Save the file as UTF-8.", name_, line_);
  }

  std::string name_;
  std::string pending_;
  int64_t line_ = 1;
  bool started_ = false;
  bool utf16_ = false;
  bool big_endian_ = false;
};

std::string with_plain_line_ends(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  for (size_t end = 0; (end = text.find('\r')) != std::string_view::npos;) {
    result += text.substr(0, end);
    text.remove_prefix(end + 1);
    if (!text.starts_with('\n')) result += '\n';
  }
  result += text;
  return result;
}

}  // namespace

std::string read_file_bytes(const std::filesystem::path& file, int64_t max_bytes) {
  Decompressor reader(file);
  std::string bytes;
  while (reader.read(bytes)) {
    if (std::ssize(bytes) > max_bytes) {
      refuse("{} is larger than {}, the limit for such a file. Is it the right one?", file.string(),
             format_bytes(max_bytes));
    }
  }
  return bytes;
}

std::string decode_text(std::string_view bytes, const std::string& name) {
  Transcoder transcoder(name);
  std::string text;
  transcoder.append(bytes, text);
  transcoder.finish();
  while (text.starts_with(utf8_mark)) text.erase(0, utf8_mark.size());
  text = with_plain_line_ends(text);
  require_utf8(text, name, 1);
  if (text.find('\0') != std::string::npos) refuse("{} is not text: it holds zero bytes.", name);
  return text;
}

std::string read_text_file(const std::filesystem::path& file, int64_t max_bytes) {
  return decode_text(read_file_bytes(file, max_bytes), file.string());
}

struct TextReader::Impl {
  explicit Impl(const std::filesystem::path& file) : name(file), stored(file), transcoder(name) {}

  std::string name;
  Decompressor stored;
  Transcoder transcoder;
  std::string piece;
  std::string lines;  ///< Read and not yet returned, from `next` on.
  size_t next = 0;
  bool after_return = false;
  int64_t line_number = 0;
};

TextReader::TextReader(const std::filesystem::path& file) : impl_(std::make_unique<Impl>(file)) {}
TextReader::~TextReader() = default;

int64_t TextReader::line_number() const { return impl_->line_number; }
int64_t TextReader::stored_bytes_read() const { return impl_->stored.stored_bytes_read(); }

bool TextReader::read(std::string& out) {
  impl_->piece.clear();
  if (!impl_->stored.read(impl_->piece)) {
    impl_->transcoder.finish();
    return false;
  }
  impl_->transcoder.append(impl_->piece, out);
  return true;
}

bool TextReader::read_line(std::string& line, int64_t max_bytes) {
  Impl& self = *impl_;
  line.clear();
  for (bool ended = false; !ended;) {
    if (self.next == self.lines.size()) {
      self.lines.clear();
      self.next = 0;
      if (read(self.lines)) continue;
      if (line.empty()) return false;
      break;
    }
    std::string_view rest = std::string_view(self.lines).substr(self.next);
    if (std::exchange(self.after_return, false) && rest.starts_with('\n')) {
      ++self.next;
      continue;
    }
    const size_t feed = rest.find('\n');
    const size_t size = std::min(rest.substr(0, feed).find('\r'), feed);
    ended = size != std::string_view::npos;
    line += rest.substr(0, size);
    self.next += ended ? size + 1 : rest.size();
    self.after_return = ended && rest[size] == '\r';
    if (std::ssize(line) > max_bytes) {
      refuse("{}:{}: the line is longer than the limit of {}. Split it.", self.name,
             self.line_number + 1, format_bytes(max_bytes));
    }
  }
  ++self.line_number;
  // Files joined with cat have a mark wherever one of them began.
  while (line.starts_with(utf8_mark)) line.erase(0, utf8_mark.size());
  require_utf8(line, self.name, self.line_number);
  return true;
}

}  // namespace weft
