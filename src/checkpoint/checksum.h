#pragma once

#include <zlib.h>

#include <string_view>

#include "base/counts.h"

namespace weft::checkpoint {

inline uint32_t checksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// CRC-32 is linear: a block's checksum is the XOR of these terms over any pieces that tile it. So
/// ranks checksum only what they own, and the result does not depend on who owned what.
inline uint32_t checksum_term(std::string_view piece, int64_t bytes_after_it) {
  return crc32_combine(checksum(piece), 0, bytes_after_it);
}

}  // namespace weft::checkpoint
