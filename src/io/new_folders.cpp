#include "io/new_folders.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "io/file.h"

namespace weft {

NewFolders::NewFolders(const std::filesystem::path& folder, std::string_view cure) {
  std::error_code error;
  std::filesystem::path missing = std::filesystem::absolute(folder, error);
  for (; missing.has_relative_path() && !path_exists(missing); missing = missing.parent_path()) {
    created_.push_back(missing);
  }
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (!error) return;
  remove_empty();
  refuse("cannot write in {}: {}.{}{}", folder.string(), error.message(), cure.empty() ? "" : " ",
         cure);
}

void NewFolders::remove_empty() const {
  for (const std::filesystem::path& folder : created_) rmdir(folder.c_str());
}

}  // namespace weft
