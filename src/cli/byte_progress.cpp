#include "cli/byte_progress.h"

#include <unistd.h>

#include <cstdio>

#include "base/clock.h"
#include "base/units.h"

namespace weft {
namespace {

constexpr const char* clear_line = "\r\033[K";

}  // namespace

ByteProgress::ByteProgress(int64_t total_bytes)
    : total_(total_bytes), terminal_(isatty(STDERR_FILENO) != 0) {}

void ByteProgress::advance(int64_t bytes, int64_t tokens) {
  done_ += bytes;
  const double now = seconds();
  if (now - shown_at_ < (terminal_ ? 0.2 : 10)) return;
  shown_at_ = now;
  const double rate = static_cast<double>(done_) / now;
  std::string line = fmt::format("{} read, {} tokens, {}/s", format_bytes(done_),
                                 format_count(tokens), format_bytes(std::llround(rate)));
  // The size of a pipe is not known.
  if (done_ > 0 && done_ <= total_) {
    line = fmt::format("{:3}%  {}, {} left", 100 * done_ / total_, line,
                       format_duration(static_cast<double>(total_ - done_) / rate));
  }
  std::fputs((terminal_ ? clear_line + line : line + "\n").c_str(), stderr);
}

void ByteProgress::clear() {
  if (terminal_ && std::exchange(shown_at_, 0) > 0) std::fputs(clear_line, stderr);
}

double ByteProgress::seconds() const { return seconds_since(start_); }

}  // namespace weft
