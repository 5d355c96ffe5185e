#include "parallel/communicator.h"

#include <vector>

#include "kernels/lap_clock.h"
#include "parallel/call.h"

namespace weft {
namespace {

struct Sorted {
  std::vector<Message> remote;
  std::vector<Tensor> local;
};

Sorted sort_out(std::span<const Message> messages, const Communicator& group) {
  Sorted sorted;
  sorted.remote.reserve(messages.size());
  for (const Message& message : messages) {
    expect(message.peer >= 0 && message.peer < group.size(), "a peer inside the group");
    if (message.tensor.size() == 0) continue;
    if (message.peer == group.rank()) {
      sorted.local.push_back(message.tensor.flat());
    } else {
      sorted.remote.push_back({message.peer, message.tensor.flat()});
    }
  }
  return sorted;
}

void copy(Stream& stream, const Tensor& from, const Tensor& to) {
  expect(from.dtype == to.dtype && from.size() == to.size(), "a message to fit its receiver");
  if (from.data != to.data) stream.transfer(from, to);
}

}  // namespace

void Communicator::all_reduce(Stream& stream, const Tensor& tensor) {
  if (size_ == 1 || tensor.size() == 0) return;
  name_errand(stream, this, static_cast<int>(Operation::all_reduce));
  start_collective(stream, Operation::all_reduce, tensor.flat(), {});
}

void Communicator::reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& part) {
  collective_over_parts(stream, Operation::reduce_scatter, whole.flat(), part.flat());
}

void Communicator::all_gather(Stream& stream, const Tensor& part, const Tensor& whole) {
  collective_over_parts(stream, Operation::all_gather, whole.flat(), part.flat());
}

void Communicator::start_collective(Stream& stream, Operation operation, const Tensor& whole,
                                    const Tensor& part) {
  if (is_observed()) (*observer_)(stream, group(), collective_call(stream, operation, whole));
  run_collective(stream, operation, whole, part);
}

void Communicator::collective_over_parts(Stream& stream, Operation operation, const Tensor& whole,
                                         const Tensor& part) {
  expect(whole.dtype == part.dtype && whole.size() == part.size() * size_,
         "a tensor of one part for each member");
  if (part.size() == 0) return;
  name_errand(stream, this, static_cast<int>(operation));
  if (size_ > 1) {
    start_collective(stream, operation, whole, part);
  } else if (operation == Operation::all_gather) {
    copy(stream, part, whole);
  } else {
    copy(stream, whole, part);
  }
}

void Communicator::exchange(Stream& stream, std::span<const Message> sends,
                            std::span<const Message> receives) {
  const Sorted out = sort_out(sends, *this);
  const Sorted in = sort_out(receives, *this);
  expect(out.local.size() == in.local.size(), "a member to receive what it sends to itself");
  name_errand(stream, this, static_cast<int>(Operation::exchange));
  for (size_t i = 0; i < out.local.size(); ++i) copy(stream, out.local[i], in.local[i]);
  if (out.remote.empty() && in.remote.empty()) return;
  if (is_observed()) {
    (*observer_)(stream, group(), exchange_call(stream, group(), out.remote, in.remote));
  }
  run_exchange(stream, out.remote, in.remote);
}

void Communicator::all_to_all(Stream& stream, const Tensor& from, const Tensor& to) {
  const auto runs_of_rows = [&](const Tensor& tensor) {
    expect(tensor.rows % size_ == 0, "rows that divide among the members");
    const int64_t rows = tensor.rows / size_;
    std::vector<Message> runs(size_);
    for (int peer = 0; peer < size_; ++peer) {
      runs[peer] = {peer, tensor.row_range(peer * rows, rows)};
    }
    return runs;
  };
  exchange(stream, runs_of_rows(from), runs_of_rows(to));
}

}  // namespace weft
