#include "checkpoint/seal.h"

#include <charconv>

#include "base/units.h"
#include "checkpoint/checksum.h"
#include "checkpoint/damaged.h"
#include "io/file.h"

namespace weft::checkpoint {
namespace {

constexpr size_t user_block_bytes = 512;
constexpr int64_t most_bytes = int64_t{2} << 30;
constexpr std::string_view magic = "weft-checkpoint crc32=";
constexpr size_t checksum_digits = 8;
constexpr size_t checked_from = magic.size() + checksum_digits;
constexpr std::string_view version_label = " version=";

}  // namespace

std::string seal(std::string_view image, int64_t version) {
  std::string file = fmt::format("{}{:08}{}{}\n", magic, 0, version_label, version);
  file.resize(user_block_bytes);
  file += image;
  if (std::ssize(file) > most_bytes) {
    fail("the tokenizer and other side files pass the limit of {}", format_bytes(most_bytes));
  }
  file.replace(magic.size(), checksum_digits,
               checksum_text(std::string_view(file).substr(checked_from)));
  return file;
}

SealedImage read_sealed(const File& file) {
  const std::filesystem::path& path = file.path();
  const int64_t size = file.size();
  const bool fits = size > int64_t{user_block_bytes} && size <= most_bytes;
  std::string bytes(fits ? size : 0, '\0');
  file.read_at(0, bytes.data(), std::ssize(bytes));
  if (!bytes.starts_with(magic)) {
    throw DamagedCheckpoint(path.string() + " is not the index of a weft checkpoint");
  }
  const std::string_view checked = std::string_view(bytes).substr(checked_from);
  if (bytes.compare(magic.size(), checksum_digits, checksum_text(checked)) != 0) {
    throw_mismatch(path.string(), "", checksum(checked));
  }
  int64_t version = 0;
  std::from_chars(&bytes[checked_from + version_label.size()], &bytes[user_block_bytes], version);
  if (version < 1) throw DamagedCheckpoint(path.string() + " has no format version");
  bytes.erase(0, user_block_bytes);
  return {version, std::move(bytes)};
}

}  // namespace weft::checkpoint
