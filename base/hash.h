#pragma once

#include <string>
#include <string_view>

#include "base/counts.h"

namespace weft {

/// 64-bit FNV-1a, for names and other short values. Initial weights and stored fingerprints depend
/// on it bit for bit. io/hash.h has a faster hash for bulk data.
class Digest {
 public:
  void add_bytes(std::string_view bytes) {
    for (const unsigned char byte : bytes) state_ = (state_ ^ byte) * 0x100000001B3;
  }
  void add(int64_t number) { add_bytes({reinterpret_cast<const char*>(&number), sizeof number}); }
  /// Adds the length first, so that "ab", "c" differs from "a", "bc".
  void add(std::string_view text) {
    add(std::ssize(text));
    add_bytes(text);
  }

  int64_t value() const { return static_cast<int64_t>(state_); }
  std::string text() const { return fmt::format("{:016x}", state_); }

 private:
  uint64_t state_ = 0xCBF29CE484222325;
};

}  // namespace weft
