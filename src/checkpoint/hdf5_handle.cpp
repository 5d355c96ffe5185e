#include "checkpoint/hdf5_handle.h"

namespace weft::checkpoint::hdf5 {
namespace {

// HDF5 looks on disk even for a file in memory, and nothing can exist under this name.
constexpr const char* memory_name = "/dev/null/in-memory.h5";
constexpr size_t memory_increment = size_t{1} << 20;

herr_t keep_innermost(unsigned depth, const H5E_error2_t* error, void* message) {
  if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(message) = error->desc;
  return 0;
}

}  // namespace

std::unique_lock<std::mutex> lock_library() {
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return lock;
}

int64_t check(int64_t result) {
  if (result >= 0) return result;
  std::string message = "unknown error";
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &message);
  throw LibraryError("HDF5: " + message);
}

Handle dataspace(const std::vector<int64_t>& shape) {
  if (shape.empty()) return Handle(H5Screate(H5S_SCALAR));
  const std::vector<hsize_t> extent(shape.begin(), shape.end());
  return Handle(H5Screate_simple(narrow(std::ssize(extent)), extent.data(), nullptr));
}

Handle text_type() {
  Handle type(H5Tcopy(H5T_C_S1));
  check(H5Tset_size(type, H5T_VARIABLE));
  check(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

Handle timeless(hid_t property_class) {
  Handle properties(H5Pcreate(property_class));
  check(H5Pset_obj_track_times(properties, false));
  return properties;
}

Handle create_in_memory() {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_fapl_core(access, memory_increment, false));
  return Handle(H5Fcreate(memory_name, H5F_ACC_TRUNC, timeless(H5P_FILE_CREATE), access));
}

std::string image_of(const Handle& file) {
  check(H5Fflush(file, H5F_SCOPE_LOCAL));
  std::string image(check(H5Fget_file_image(file, nullptr, 0)), '\0');
  check(H5Fget_file_image(file, image.data(), image.size()));
  return image;
}

Handle open_in_memory(std::string_view image, bool writable) {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_fapl_core(access, memory_increment, false));
  check(H5Pset_file_image(access, const_cast<char*>(image.data()), image.size()));  // Copies.
  return Handle(H5Fopen(memory_name, writable ? H5F_ACC_RDWR : H5F_ACC_RDONLY, access));
}

}  // namespace weft::checkpoint::hdf5
