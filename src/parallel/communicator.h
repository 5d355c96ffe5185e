#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "kernels/stream.h"
#include "parallel/mesh.h"

namespace weft {

enum class Operation { connect, all_reduce, reduce_scatter, all_gather, exchange };

constexpr std::string_view name_of(Operation operation) {
  constexpr std::string_view names[] = {"connect", "all-reduce", "reduce-scatter", "all-gather",
                                        "exchange"};
  return names[static_cast<int>(operation)];
}

/// One side of a transfer between two members of a group.
struct Message {
  int peer = 0;  ///< The other member's rank within the group.
  Tensor tensor;
};

struct Call;
/// Is told of each call among several ranks, just before it is queued.
using CallObserver = std::function<void(Stream&, const Group&, const Call&)>;

/// Runs collectives among a group of ranks, on contiguous device tensors and in stream order. Every
/// member must make the same calls in the same order.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The members' world ranks, if a Network made this.
  const Group& group() const { return group_ranks_; }

  /// Sums in place.
  void all_reduce(Stream& stream, const Tensor& tensor);
  /// Member i receives the sum of everyone's i-th part. `part` may be its own part of `whole`.
  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& part);
  /// `part` may be this member's own part of `whole`.
  void all_gather(Stream& stream, const Tensor& part, const Tensor& whole);
  /// Runs all the sends and receives as one batch, like ncclGroupStart/End. Messages have no tags
  /// and are not buffered: those between two members match in order, and a send ends only when it
  /// is received. A peer may be this member.
  void exchange(Stream& stream, std::span<const Message> sends, std::span<const Message> receives);

  /// Splits both tensors into equal blocks of rows. Block i is sent to and received from member i.
  void all_to_all(Stream& stream, const Tensor& from, const Tensor& to);

 private:
  friend class Network;

  /// A back end receives only tensors that are checked and not empty, and only peers other than
  /// itself. `part` is unused in an all-reduce. A group of one only copies, and needs no back end.
  virtual void run_collective(Stream&, Operation, const Tensor& /*whole*/, const Tensor& /*part*/) {
  }
  virtual void run_exchange(Stream&, std::span<const Message> /*sends*/,
                            std::span<const Message> /*receives*/) {}

  bool is_observed() const { return observer_ != nullptr && *observer_; }
  void start_collective(Stream& stream, Operation operation, const Tensor& whole,
                        const Tensor& part);
  void collective_over_parts(Stream& stream, Operation operation, const Tensor& whole,
                             const Tensor& part);

  int rank_;
  int size_;
  Group group_ranks_;
  const CallObserver* observer_ = nullptr;
};

}  // namespace weft
