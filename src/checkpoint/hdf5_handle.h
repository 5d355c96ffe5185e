// Wraps HDF5's C interface, turning its failures into exceptions.
#pragma once

#include <hdf5.h>

#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/counts.h"

namespace weft::checkpoint::hdf5 {

class LibraryError : public Error {
 public:
  explicit LibraryError(const std::string& message) : Error(ExitCode::failed, message) {}
};

/// HDF5 is not thread-safe, so hold this lock while you use it. It also stops HDF5 from printing
/// errors, since check() throws them.
[[nodiscard]] std::unique_lock<std::mutex> lock_library();

/// Throws HDF5's error message if `result` is negative, and otherwise returns `result`.
int64_t check(int64_t result);

/// Owns an HDF5 identifier of any kind.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(check(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }
  /// Closes the object and checks the result. Use it where closing writes to disk and may fail.
  void close() { check(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID))); }

 private:
  hid_t id_;
};

Handle dataspace(const std::vector<int64_t>& shape);
Handle text_type();
/// Returns creation properties that store no timestamps, so that equal contents give equal bytes.
Handle timeless(hid_t property_class);

Handle create_in_memory();
Handle open_in_memory(std::string_view image, bool writable = false);
/// Returns the bytes of a file that is in memory.
std::string image_of(const Handle& file);

}  // namespace weft::checkpoint::hdf5
