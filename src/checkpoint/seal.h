// The seal is the first line of index.h5, in the user block that HDF5 skips. It lets a reader check
// every byte and the format version before HDF5 parses anything. Later versions must keep it as it
// is.
#pragma once

#include <string>
#include <string_view>

#include "io/file.h"

namespace weft::checkpoint {

struct SealedImage {
  int64_t version = 0;
  std::string image;  ///< The HDF5 file without the user block.
};

std::string seal(std::string_view image, int64_t version);
/// Throws DamagedCheckpoint or FileError.
SealedImage read_sealed(const File& file);

}  // namespace weft::checkpoint
