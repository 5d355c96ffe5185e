// NCCL has no call that names the network that it chose, but its log does.
#pragma once

#include <string>
#include <string_view>

namespace weft {

struct NcclTransport {
  std::string network;  ///< Such as "IB", "AWS Libfabric" or "Socket". Empty if the log has none.
  bool used_sockets = false;  ///< Whether some connection went through TCP.
};

NcclTransport parse_nccl_log(std::string_view log);

/// Sends NCCL's log to memory. Make it before NCCL's first call. If the user has set NCCL_DEBUG,
/// the destructor prints the log.
class NcclLog {
 public:
  NcclLog();
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;
  ~NcclLog();

  std::string text() const;

 private:
  int descriptor_;
  bool is_wanted_;
};

}  // namespace weft
