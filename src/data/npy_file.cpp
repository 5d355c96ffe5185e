// NumPy's .npy files, whose header is a Python dictionary.
#include <array>

#include "data/token_file.h"
#include "io/text_file.h"

namespace weft {
namespace {

/// Returns what follows `key` in the header, between the two delimiters.
std::string_view npy_value(std::string_view header, std::string_view key, char opening,
                           char closing) {
  const size_t at = header.find(key);
  const size_t start = at == header.npos ? at : header.find(opening, at + key.size());
  if (start == header.npos) return {};
  return header.substr(start + 1, header.find(closing, start + 1) - start - 1);
}

/// Ids lie below 2^31, so the signed types serve for unsigned ones too.
std::optional<TokenType> npy_type(std::string_view name) {
  using enum TokenType;
  constexpr auto types = std::to_array<std::pair<std::string_view, TokenType>>({{"|u1", u8},
                                                                                {"|i1", i8},
                                                                                {"<u2", u16},
                                                                                {"<i2", i16},
                                                                                {"<u4", i32},
                                                                                {"<i4", i32},
                                                                                {"<u8", i64},
                                                                                {"<i8", i64}});
  for (const auto& [known, type] : types) {
    if (name == known) return type;
  }
  return {};
}

}  // namespace

TokenFile open_npy(const std::filesystem::path& path, std::optional<int> bare_bytes) {
  const File file(path);
  const std::string name = path;
  const std::string start = file.read_up_to(1 << 16);
  if (!start.starts_with("\x93NUMPY")) {
    // OLMo's files have this extension, and no header.
    if (bare_bytes) return open_bare(file, *bare_bytes);
    refuse(
        "{} has no NumPy header. If it holds nothing but token ids, set data.token-type to uint16 "
        "or uint32.",
        name);
  }
  int64_t first_byte = INT64_MAX;
  if (start.size() >= 12) {
    first_byte =
        start[6] == 1 ? 10 + file.read_at<uint16_t>(8) : 12 + int64_t{file.read_at<uint32_t>(8)};
  }
  if (first_byte > std::ssize(start)) refuse("{} is cut off in its header. Copy it again.", name);
  const std::string_view header = std::string_view(start).substr(0, first_byte);
  const std::string_view type_name = npy_value(header, "'descr'", '\'', '\'');
  const std::optional<TokenType> type = npy_type(type_name);
  if (!type || header.find("'fortran_order': True") != header.npos) {
    refuse("{} is not an array of little-endian integers in C order. Save the ids as one.", name);
  }
  double count = 1;
  for (std::string_view shape = npy_value(header, "'shape'", '(', ')'); !shape.empty();) {
    const std::string_view size = shape.substr(0, shape.find_first_of(", "));
    if (!size.empty()) count *= as_number<double>(size).value_or(-1);
    shape.remove_prefix(std::min(size.size() + 1, shape.size()));
  }
  if (!(count >= 0 && count < 1e15)) refuse("{} is damaged: its shape is not valid.", name);
  const auto tokens = static_cast<int64_t>(count);
  require_size(file, first_byte + tokens * size_of(*type), "header");
  return {path, name, *type, first_byte, tokens};
}

}  // namespace weft
