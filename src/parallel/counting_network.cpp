#include "parallel/counting_network.h"

namespace weft {
namespace {

class CountingCommunicator final : public Communicator {
 public:
  CountingCommunicator(Traffic& traffic, int group, int rank)
      : Communicator(rank, narrow(std::ssize(traffic.groups[group]))),
        traffic_(traffic),
        group_(group) {}

 private:
  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& /*part*/) override {
    traffic_.calls.push_back({group_, stream.role(), operation, whole.dtype, whole.bytes()});
  }

  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override {
    Call call{.group = group_,
              .role = stream.role(),
              .operation = Operation::exchange,
              .sends = transfers(sends),
              .receives = transfers(receives)};
    for (const Transfer& send : call.sends) call.bytes += send.bytes;
    traffic_.calls.push_back(std::move(call));
  }

  std::vector<Transfer> transfers(std::span<const Message> messages) const {
    std::vector<Transfer> list;
    list.reserve(messages.size());
    for (const auto& [peer, tensor] : messages) {
      list.push_back({traffic_.groups[group_][peer], tensor.dtype, tensor.bytes()});
    }
    return list;
  }

  Traffic& traffic_;
  int group_;
};

}  // namespace

std::unique_ptr<Communicator> CountingNetwork::create(const Group& group) {
  const int index = narrow(std::ssize(traffic_.groups));
  traffic_.groups.push_back(group);
  traffic_.calls.push_back({.group = index, .operation = Operation::connect});
  return std::make_unique<CountingCommunicator>(traffic_, index, position_in(group, world_rank_));
}

}  // namespace weft
