#include "parallel/call.h"

namespace weft {

Call collective_call(const Stream& stream, Operation operation, const Tensor& whole) {
  return {0, stream.role(), operation, whole.dtype, whole.bytes()};
}

Call exchange_call(const Stream& stream, const Group& members, std::span<const Message> sends,
                   std::span<const Message> receives) {
  const auto transfers = [&](std::span<const Message> messages) {
    std::vector<Transfer> list;
    list.reserve(messages.size());
    for (const auto& [peer, tensor] : messages) {
      list.push_back({members[peer], tensor.dtype, tensor.bytes()});
    }
    return list;
  };
  Call call{.role = stream.role(),
            .operation = Operation::exchange,
            .sends = transfers(sends),
            .receives = transfers(receives)};
  for (const Transfer& send : call.sends) call.bytes += send.bytes;
  return call;
}

}  // namespace weft
