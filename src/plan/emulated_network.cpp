#include "plan/emulated_network.h"

#include <algorithm>

namespace weft {

class EmulatedNetwork::Peers final : public Communicator {
 public:
  Peers(EmulatedNetwork& network, const Group& members)
      : Communicator(position_in(members, network.mesh_.rank()), narrow(std::ssize(members))),
        network_(network),
        joins_stages_(members == network.mesh_.pipeline_group()),
        ring_(network.job_.machine, members) {
    const int stage = network.mesh_.stage();
    if (network.mesh_.rank() == network.job_.rank_of_stage(stage)) {
      worst_.emplace(network.job_, stage, members);
    }
  }

 private:
  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& part) override {
    std::vector<kernels::Move> moves;
    if (operation == Operation::all_reduce) {
      moves.push_back({whole, whole});
    } else {
      for (int member = 0; member < size(); ++member) {
        const Tensor theirs = whole.col_range(member * part.cols, part.cols);
        if (operation == Operation::all_gather) {
          moves.push_back({part, theirs});
        } else {
          moves.push_back({theirs, member == rank() ? part : theirs});
        }
      }
    }
    run(stream, collective_call(stream, operation, whole), std::move(moves));
  }

  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override {
    std::vector<Tensor> unread;
    unread.reserve(sends.size());
    for (const Message& message : sends) unread.push_back(message.tensor);
    std::vector<kernels::Move> moves;
    for (const Message& message : receives) {
      const Tensor& to = message.tensor;
      const auto twin = std::ranges::find_if(unread, [&](const Tensor& sent) {
        return !joins_stages_ && sent.dtype == to.dtype && sent.size() == to.size();
      });
      moves.push_back({twin != unread.end() ? *twin : Tensor{}, to});
      if (twin != unread.end()) unread.erase(twin);
    }
    for (const Tensor& sent : unread) moves.push_back({sent, sent});
    run(stream, exchange_call(stream, group(), sends, receives), std::move(moves));
  }

  /// A move of a tensor onto itself stands for the memory traffic of sending it.
  void run(Stream& stream, const Call& call, std::vector<kernels::Move> moves) {
    if (network_.free_links_) {
      std::erase_if(moves,
                    [](const kernels::Move& move) { return move.from.data == move.to.data; });
      return kernels::stand_in(stream, {std::move(moves)});
    }
    const double seconds = cost_of(call).seconds;
    if (joins_stages_ && call.operation == Operation::exchange) {
      network_.handover_seconds_ = std::max(network_.handover_seconds_, seconds);
    }
    const int channels = channels_of(network_.job_.machine, network_.mesh_.rank(), group(), call);
    kernels::stand_in(stream, {std::move(moves), channels, seconds});
  }

  CallCost cost_of(const Call& call) const {
    if (worst_) return worst_->cost_of(call);
    return cost_of_call(network_.job_.machine, network_.mesh_.rank(), ring_, call);
  }

  EmulatedNetwork& network_;
  bool joins_stages_;
  Ring ring_;
  /// A stage's first rank stands for all of its ranks, and so for the worst placed.
  std::optional<WorstGroup> worst_;
};

EmulatedNetwork::EmulatedNetwork(const Job& job, int rank, bool free_links)
    : job_(job), mesh_(job.options.layout, rank), free_links_(free_links) {}

std::unique_ptr<Communicator> EmulatedNetwork::create(const Group& group, Stream::Role /*role*/) {
  return std::make_unique<Peers>(*this, group);
}

}  // namespace weft
