#include "hub/staging.h"

#include "io/atomic_file.h"
#include "io/shared_storage.h"

namespace weft::hub {

namespace fs = std::filesystem;

Staging::Staging(fs::path folder)
    : folder_(std::move(folder)), hidden_(folder_ / ".weft-export"), new_folders_(folder_) {
  if (!try_lock(locked_folder_.emplace(folder_, File::Mode::folder), LockKind::exclusive)) {
    refuse("another export or upcycle is writing to {}. Run this one when it has ended.",
           folder_.string());
  }
  std::error_code error;
  fs::remove_all(hidden_, error);  // A killed export may have left it.
  if (!error) fs::create_directory(hidden_, error);
  if (error) refuse("cannot write in {}: {}.", folder_.string(), error.message());
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(hidden_, ignored);
}

fs::path Staging::add(const std::string& name) {
  names_.push_back(name);
  create_folder((hidden_ / name).parent_path());
  return hidden_ / name;
}

void Staging::write(const std::string& name, std::string_view bytes) {
  write_atomically(add(name), bytes);
}

void Staging::publish(const std::vector<std::string>& replaced) {
  std::error_code error;
  for (const std::string& name : names_) {
    sync_path(hidden_ / name);
    create_folder((folder_ / name).parent_path());
    if (fs::is_directory(fs::symlink_status(folder_ / name, error))) {
      refuse("{} is a folder, where a file must go. Move it away.", (folder_ / name).string());
    }
  }
  for (const std::string& name : replaced) {
    fs::remove(folder_ / name, error);
    if (error) throw FileError("replace", folder_ / name, error.value());
  }
  for (const std::string& name : names_) rename_path(hidden_ / name, folder_ / name);
  sync_path(folder_);
}

}  // namespace weft::hub
