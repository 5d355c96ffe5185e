#include "parallel/counting_network.h"

namespace weft {
namespace {

class CountingCommunicator final : public Communicator {
 public:
  CountingCommunicator(const Traffic& traffic, const CountingNetwork::Listener& listener, int group,
                       int rank)
      : Communicator(rank, narrow(std::ssize(traffic.groups[group]))),
        traffic_(traffic),
        listener_(listener),
        group_(group) {}

 private:
  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& /*part*/) override {
    report(collective_call(stream, operation, whole));
  }

  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override {
    report(exchange_call(stream, traffic_.groups[group_], sends, receives));
  }

  void report(Call call) const {
    call.group = group_;
    listener_(traffic_.groups[group_], std::move(call));
  }

  const Traffic& traffic_;
  const CountingNetwork::Listener& listener_;
  int group_;
};

}  // namespace

CountingNetwork::CountingNetwork(int world_rank)
    : CountingNetwork(world_rank, [this](const Group&, Call call) { record(std::move(call)); }) {}

CountingNetwork::CountingNetwork(int world_rank, Listener listener)
    : world_rank_(world_rank), listener_(std::move(listener)) {}

std::unique_ptr<Communicator> CountingNetwork::create(const Group& group, Stream::Role role) {
  const int index = narrow(std::ssize(traffic_.groups));
  traffic_.groups.push_back(group);
  traffic_.roles.push_back(role);
  record({.group = index, .role = role, .operation = Operation::connect});
  return std::make_unique<CountingCommunicator>(traffic_, listener_, index,
                                                position_in(group, world_rank_));
}

void CountingNetwork::record(Call call) {
  const auto [entry, is_new] =
      index_of_.try_emplace(std::move(call), narrow(std::ssize(index_of_)));
  if (is_new) traffic_.distinct_calls.push_back(entry->first);
  traffic_.order.push_back(entry->second);
}

}  // namespace weft
