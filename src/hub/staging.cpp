#include "hub/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "data/file.h"

namespace weft::hub {
namespace {

namespace fs = std::filesystem;

void sync(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some file systems cannot sync a folder, and say so with EINVAL.
  const bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
  const int cause = errno;
  close(descriptor);
  if (!synced) fail("cannot write {}: {}", path.string(), std::generic_category().message(cause));
}

void check(const std::error_code& error, const fs::path& path) {
  if (error) fail("cannot write {}: {}", path.string(), error.message());
}

void make_parent(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  check(error, file);
}

}  // namespace

Staging::Staging(fs::path folder) : folder_(std::move(folder)), hidden_(folder_ / ".weft-export") {
  std::error_code error;
  made_folder_ = fs::create_directories(folder_, error);
  if (error) refuse("cannot make the folder {}: {}.", folder_.string(), error.message());
  lock();
  fs::remove_all(hidden_, error);  // What a killed export left.
  if (!error) fs::create_directory(hidden_, error);
  if (error) {
    close(descriptor_);
    refuse("cannot write in {}: {}.", folder_.string(), error.message());
  }
}

// Where the file system has no locks, the export goes on without one.
void Staging::lock() {
  descriptor_ = open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    refuse("another export or upcycle is writing to {}. Run this one when it has ended.",
           folder_.string());
  }
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(hidden_, ignored);
  if (made_folder_) fs::remove(folder_, ignored);  // Fails unless it is empty.
  close(descriptor_);
}

fs::path Staging::add(const std::string& name) {
  names_.push_back(name);
  make_parent(hidden_ / name);
  return hidden_ / name;
}

void Staging::write(const std::string& name, std::string_view bytes) {
  AtomicFile file(add(name));
  file.append(bytes);
  file.publish();
}

void Staging::publish(const std::vector<std::string>& replaced) {
  std::error_code error;
  for (const std::string& name : names_) {
    sync(hidden_ / name);
    make_parent(folder_ / name);
    if (fs::is_directory(fs::symlink_status(folder_ / name, error))) {
      refuse("{} is a folder, where a file must go. Move it away.", (folder_ / name).string());
    }
  }
  for (const std::string& name : replaced) {
    fs::remove(folder_ / name, error);
    check(error, folder_ / name);
  }
  for (const std::string& name : names_) {
    fs::rename(hidden_ / name, folder_ / name, error);
    check(error, folder_ / name);
  }
  sync(folder_);
}

}  // namespace weft::hub
