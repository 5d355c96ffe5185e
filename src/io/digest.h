// Tells whether content has changed. No defence against someone who wants a collision.
#pragma once

#include <string>
#include <string_view>

#include "io/file.h"

namespace weft {

/// 64-bit FNV-1a.
class Digest {
 public:
  void add_bytes(std::string_view bytes) {
    for (unsigned char byte : bytes) state_ = (state_ ^ byte) * 0x100000001B3;
  }
  void add(int64_t number) { add_bytes(bytes_of(&number)); }
  void add(std::string_view text) {
    add(std::ssize(text));
    add_bytes(text);
  }

  /// Adds its size, and all of a file of up to `whole_up_to` bytes, or blocks spread over it.
  void add_sample_of(const InputFile& file, int64_t whole_up_to) {
    constexpr int64_t blocks = 16;
    constexpr int64_t block_bytes = 4096;
    add(file.size());
    const bool whole = file.size() <= std::max(whole_up_to, blocks * block_bytes);
    std::string block(whole ? file.size() : block_bytes, '\0');
    for (int64_t i = 0; i < (whole ? 1 : blocks); ++i) {
      file.read_at((file.size() - std::ssize(block)) * i / (blocks - 1), block.data(),
                   std::ssize(block));
      add_bytes(block);
    }
  }

  int64_t value() const { return static_cast<int64_t>(state_); }
  std::string text() const { return fmt::format("{:016x}", state_); }

 private:
  uint64_t state_ = 0xCBF29CE484222325;
};

}  // namespace weft
