#include "hub/reading.h"

namespace weft::hub {

std::string read_bytes(const File& file, int64_t offset, int64_t count) {
  if (count > file.size() - offset) refuse_broken(file.path(), "it is cut off");
  std::string bytes(count, '\0');
  file.read_at(offset, bytes.data(), count);
  return bytes;
}

int64_t read_int64(const File& file, int64_t offset) {
  if (file.size() - offset < 8) refuse_broken(file.path(), "it is cut off");
  return file.read_at<int64_t>(offset);
}

void refuse_broken(const std::filesystem::path& file, const std::string& reason) {
  refuse("{} is damaged: {}. Copy or download it again.", file.string(), reason);
}

std::string shown(std::string_view text) {
  constexpr size_t longest = 120;
  std::string result = "'";
  for (const char letter : text.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(letter);
    result += code >= ' ' && code <= '~' ? std::string(1, letter) : fmt::format("\\x{:02x}", code);
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace weft::hub
