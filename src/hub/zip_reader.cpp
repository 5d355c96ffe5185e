#include "hub/zip_reader.h"

#include <zip.h>

#include <algorithm>
#include <vector>

#include "hub/stored_tensor.h"

namespace weft::hub {
namespace {

constexpr std::string_view end_magic("PK\5\6", 4);
constexpr int64_t end_record_bytes = 22;

/// Returns the size of the central directory according to the end record at `end`, or to the zip64
/// record that a locator before it points to. Returns 0 if libzip would not accept the record.
uint64_t directory_bytes(const File& file, int64_t end) {
  constexpr std::string_view locator_magic("PK\6\7", 4);
  constexpr int64_t locator_bytes = 20;
  constexpr int64_t zip64_record_bytes = 56;
  if (file.size() - end < end_record_bytes) return 0;
  const int64_t locator = end - locator_bytes;
  if (locator >= 0 && read_bytes(file, locator, std::ssize(locator_magic)) == locator_magic) {
    const auto record = file.read_at<int64_t>(locator + 8);
    if (record < 0 || record > file.size() - zip64_record_bytes) return 0;
    return file.read_at<uint64_t>(record + 40);
  }
  const bool has_one_disk = file.read_at<uint32_t>(end + 4) == 0;
  return has_one_disk ? file.read_at<uint32_t>(end + 12) : 0;
}

/// libzip sets no limit on a directory, and parses it anew for each end record that it sees in the
/// last 64 KiB. Data may look like one by chance, but not many times.
void refuse_costly_directory(const File& file) {
  constexpr int most_records = 8;
  const int64_t start = std::max<int64_t>(file.size() - (65 << 10), 0);
  const std::string tail = read_bytes(file, start, file.size() - start);
  int records = 0;
  for (size_t at = tail.find(end_magic); at != tail.npos; at = tail.find(end_magic, at + 1)) {
    if (++records > most_records) refuse_broken(file.path(), "its zip directory has many ends");
    const uint64_t bytes = directory_bytes(file, start + static_cast<int64_t>(at));
    if (std::cmp_less_equal(bytes, max_header_bytes)) continue;
    if (std::cmp_greater(bytes, file.size())) {
      refuse_broken(file.path(), "its zip directory has an impossible size");
    }
    check_header_size(static_cast<int64_t>(bytes), "a zip directory", file.path());
  }
}

}  // namespace

ZipReader::ZipReader(const File& file)
    : path_(file.path()),
      file_bytes_(file.size()),
      archive_(nullptr, zip_discard),
      open_entry_(nullptr, zip_fclose) {
  refuse_costly_directory(file);
  archive_.reset(zip_open(path_.c_str(), ZIP_RDONLY, nullptr));
  if (!archive_) refuse_broken(path_, "its zip directory is cut off or malformed");
}

std::string ZipReader::first_name() const {
  const char* name = zip_get_name(archive_.get(), 0, 0);
  return name == nullptr ? "" : name;
}

std::optional<ZipReader::Entry> ZipReader::find(const std::string& name) const {
  zip_stat_t status;
  if (zip_stat(archive_.get(), name.c_str(), 0, &status) != 0) return std::nullopt;
  if (status.comp_method != ZIP_CM_STORE || status.encryption_method != ZIP_EM_NONE) {
    refuse(
        "{} is compressed or encrypted, which torch.save never does. Load it with torch.load "
        "and save it again.",
        path_.string());
  }
  if (status.size != status.comp_size || std::cmp_greater(status.size, file_bytes_)) {
    refuse_broken(path_, shown(name) + " has an impossible size");
  }
  return Entry{static_cast<int64_t>(status.index), static_cast<int64_t>(status.size)};
}

void ZipReader::read(int64_t entry, int64_t offset, std::span<char> out) {
  if (out.empty()) return;  // libzip 1.7 crashes when it seeks in an empty entry.
  if (entry != open_index_) {
    open_index_ = entry;
    open_entry_.reset(zip_fopen_index(archive_.get(), entry, ZIP_FL_COMPRESSED));
  }
  if (!open_entry_) refuse_broken(path_, zip_strerror(archive_.get()));
  if (zip_fseek(open_entry_.get(), offset, SEEK_SET) != 0 ||
      zip_fread(open_entry_.get(), out.data(), out.size()) != std::ssize(out)) {
    refuse_broken(path_, fmt::format("zip entry {} cannot be read to its end", entry));
  }
}

void ZipReader::verify(int64_t entry, const std::string& name) {
  zip_stat_t status;
  expect(zip_stat_index(archive_.get(), entry, 0, &status) == 0, "an entry that find() gave");
  if (status.crc == 0) return;
  // libzip checks the CRC when a read reaches the end of the entry.
  const decltype(open_entry_) whole(zip_fopen_index(archive_.get(), entry, 0), zip_fclose);
  std::vector<char> block(std::min<uint64_t>(status.size + 1, 1 << 20));
  int64_t count = whole ? 1 : -1;
  while (count > 0) count = zip_fread(whole.get(), block.data(), block.size());
  if (count < 0) refuse_broken(path_, name + " does not match its checksum");
}

}  // namespace weft::hub
