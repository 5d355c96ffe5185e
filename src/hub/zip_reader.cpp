#include "hub/zip_reader.h"

#include <zip.h>

#include <algorithm>

#include "hub/reading.h"

namespace weft::hub {
namespace {

/// libzip parses the whole directory anew for each end record that it sees in the last 64 KiB. Data
/// may look like one by chance, but not many times.
void refuse_repeated_end_records(const InputFile& file) {
  constexpr int most_records = 8;
  constexpr std::string_view magic = "PK\x05\x06";
  const int64_t searched = std::min<int64_t>(file.size(), 65 << 10);
  const std::string tail = read_bytes(file, file.size() - searched, searched);
  int records = 0;
  for (size_t at = tail.find(magic); at != std::string::npos; at = tail.find(magic, at + 1)) {
    if (++records > most_records) refuse_broken(file.path(), "its zip directory has many ends");
  }
}

}  // namespace

void ZipReader::Close::operator()(zip* archive) const { zip_discard(archive); }
void ZipReader::Close::operator()(zip_file* entry) const { zip_fclose(entry); }

ZipReader::ZipReader(const std::filesystem::path& path) : path_(path) {
  const InputFile file(path);
  file_bytes_ = file.size();
  refuse_repeated_end_records(file);
  int code = 0;
  archive_.reset(zip_open(path.c_str(), ZIP_RDONLY, &code));
  if (!archive_) refuse_broken(path, "its zip directory is cut off or malformed");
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

}  // namespace weft::hub
