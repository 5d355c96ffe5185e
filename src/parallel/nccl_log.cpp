#include "parallel/nccl_log.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/error.h"

namespace weft {

NcclTransport parse_nccl_log(std::string_view log) {
  constexpr std::string_view mark = "Using network ";
  NcclTransport transport{.used_sockets = log.find("via NET/Socket") != std::string_view::npos};
  if (const size_t start = log.find(mark); start != std::string_view::npos) {
    const std::string_view rest = log.substr(start + mark.size());
    transport.network = rest.substr(0, rest.find('\n'));
  }
  return transport;
}

NcclLog::NcclLog()
    : descriptor_(memfd_create("nccl-log", MFD_CLOEXEC)),
      is_wanted_(std::getenv("NCCL_DEBUG") != nullptr) {
  if (descriptor_ < 0) fail("cannot make a file in memory for NCCL's log");
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,NET", 1);
  setenv("NCCL_DEBUG_FILE", fmt::format("/proc/self/fd/{}", descriptor_).c_str(), 1);
}

NcclLog::~NcclLog() {
  if (is_wanted_) std::fputs(text().c_str(), stderr);
  close(descriptor_);
}

std::string NcclLog::text() const {
  std::string log;
  char block[4096];
  for (ssize_t count = 0;
       (count = pread(descriptor_, block, sizeof block, static_cast<off_t>(log.size()))) > 0;) {
    log.append(block, count);
  }
  return log;
}

}  // namespace weft
