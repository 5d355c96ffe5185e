#pragma once

#include <zlib.h>

#include <string>
#include <string_view>

#include "base/counts.h"

namespace weft::checkpoint {

inline uint32_t checksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// The checksum as eight hexadecimal digits, which is how checkpoints store it in text.
inline std::string checksum_text(std::string_view bytes) {
  return fmt::format("{:08x}", checksum(bytes));
}

/// Returns what one part of a block contributes to the block's checksum. CRC-32 is linear, so the
/// checksum is the XOR of these terms however the block is divided. Each rank can therefore
/// checksum only the values that it writes.
inline uint32_t checksum_term(std::string_view part, int64_t bytes_after_it) {
  return crc32_combine(checksum(part), 0, bytes_after_it);
}

}  // namespace weft::checkpoint
