#include "hub/staging.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "io/atomic_file.h"

namespace weft::hub {
namespace {

namespace fs = std::filesystem;

void sync(const fs::path& path) {
  Descriptor descriptor;
  if (descriptor.open(path, O_RDONLY) && descriptor.sync()) return;
  const std::string cause = last_error();
  fail("cannot write {}: {}", path.string(), cause);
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

Staging::Staging(fs::path folder)
    : folder_(std::move(folder)), hidden_(folder_ / ".weft-export"), new_folders_(folder_) {
  lock();
  std::error_code error;
  fs::remove_all(hidden_, error);  // What a killed export left.
  if (!error) fs::create_directory(hidden_, error);
  if (error) refuse("cannot write in {}: {}.", folder_.string(), error.message());
}

// Where the file system has no locks, the export goes on without one.
void Staging::lock() {
  if (!locked_folder_.open(folder_, O_RDONLY | O_DIRECTORY)) return;
  if (flock(locked_folder_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("another export or upcycle is writing to {}. Run this one when it has ended.",
           folder_.string());
  }
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(hidden_, ignored);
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
