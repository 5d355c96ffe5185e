#include "hub/zip_writer.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <deque>
#include <exception>
#include <limits>
#include <memory>

namespace weft::hub {
namespace {

constexpr int64_t alignment = 64;
constexpr int64_t local_header_bytes = 30;
constexpr int64_t extra_field_bytes = 4;
constexpr int64_t zip64_field_bytes = 20;
constexpr zip_uint16_t padding_field = 0x4246;  // The field id that torch uses for padding.

/// Feeds one entry to libzip. Exceptions cannot cross libzip, so they are kept in `failure`.
struct Source {
  const ZipEntry* entry;
  std::exception_ptr* failure;
  int64_t written = 0;
  std::string_view pending;

  int64_t read(char* out, size_t most) noexcept {
    try {
      if (pending.empty() && written < entry->size) pending = entry->next(written);
    } catch (...) {
      *failure = std::current_exception();
      return -1;
    }
    const auto count = static_cast<int64_t>(pending.copy(out, most));
    pending.remove_prefix(count);
    written += count;
    return count;
  }

  int64_t describe(zip_stat_t* status) const noexcept {
    zip_stat_init(status);
    status->valid = ZIP_STAT_SIZE | ZIP_STAT_MTIME;
    status->size = entry->size;
    status->mtime = 1'000'000'000;  // Any fixed time, so that equal models give equal files.
    return sizeof(zip_stat_t);
  }
};

zip_int64_t serve(void* state, void* data, zip_uint64_t size, zip_source_cmd_t command) {
  Source& source = *static_cast<Source*>(state);
  switch (command) {
    case ZIP_SOURCE_READ:
      return source.read(static_cast<char*>(data), size);
    case ZIP_SOURCE_STAT:
      return source.describe(static_cast<zip_stat_t*>(data));
    case ZIP_SOURCE_ERROR: {
      zip_error_t error;
      zip_error_init_with_code(&error, ZIP_ER_INTERNAL);
      return zip_error_to_data(&error, data, size);
    }
    case ZIP_SOURCE_SUPPORTS:
      return ZIP_SOURCE_SUPPORTS_READABLE;
    default:
      return 0;
  }
}

/// Adds the entry whose header will start at `offset`, and moves `offset` past its data.
bool add_entry(zip_t* archive, Source& source, int64_t& offset) {
  const ZipEntry& entry = *source.entry;
  zip_source_t* handle = zip_source_function(archive, serve, &source);
  const zip_int64_t index = zip_file_add(archive, entry.name.c_str(), handle, 0);
  if (index < 0) {
    zip_source_free(handle);
    return false;
  }
  const bool large = entry.size > std::numeric_limits<uint32_t>::max();
  offset += local_header_bytes + std::ssize(entry.name) + extra_field_bytes +
            (large ? zip64_field_bytes : 0);
  const auto padding = static_cast<zip_uint16_t>(round_up(offset, alignment) - offset);
  offset += padding + entry.size;
  const std::array<zip_uint8_t, alignment> zeros{};
  return zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
         zip_file_extra_field_set(archive, index, padding_field, ZIP_EXTRA_FIELD_NEW, zeros.data(),
                                  padding, ZIP_FL_LOCAL) == 0;
}

}  // namespace

ZipEntry ZipEntry::of(std::string name, std::string content) {
  const int64_t size = std::ssize(content);
  return {std::move(name), size, [content = std::move(content)](int64_t written) {
            return std::string_view(content).substr(written);
          }};
}

void write_zip(const std::filesystem::path& path, const std::vector<ZipEntry>& entries) {
  std::exception_ptr failure;
  std::deque<Source> sources;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr), zip_discard);
  if (!archive) fail("cannot create {}", path.string());

  int64_t offset = 0;
  const bool added = std::all_of(entries.begin(), entries.end(), [&](const ZipEntry& entry) {
    return add_entry(archive.get(), sources.emplace_back(Source{&entry, &failure}), offset);
  });
  if (!added || zip_close(archive.get()) != 0) {
    if (failure) std::rethrow_exception(failure);
    fail("cannot write {}: {}", path.string(), zip_strerror(archive.get()));
  }
  [[maybe_unused]] const zip_t* freed_by_closing = archive.release();
}

}  // namespace weft::hub
