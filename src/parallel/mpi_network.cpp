// The network of a CPU build, over MPI.
#include <algorithm>
#include <cstring>
#include <exception>
#include <thread>

#include "base/clock.h"
#include "kernels/convert.h"
#include "kernels/device.h"
#include "parallel/network.h"
#include "parallel/requests.h"

namespace weft {
namespace {

using namespace std::chrono_literals;

/// A reduction runs in rounds, each of which receives this many bytes from all peers together.
constexpr int64_t round_bytes = int64_t{2} << 20;

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.as<std::byte>(), static_cast<size_t>(tensor.bytes())};
}

/// Returns elements [first, first + count) of a vector, clipped to its length.
Tensor clipped(const Tensor& vector, int64_t first, int64_t count) {
  first = std::min(first, vector.cols);
  return vector.col_range(first, std::min(count, vector.cols - first));
}

template <class T>
void add_rows_as(const Tensor& terms, const Tensor& sum) {
  T* const total = terms.as<T>();
  for (int64_t row = 1; row < terms.rows; ++row) {
    const T* const term = total + row * terms.stride;
#pragma omp simd
    for (int64_t i = 0; i < terms.cols; ++i) total[i] += term[i];
  }
  std::memmove(sum.data, total, sum.bytes());
}

/// Adds the rows of `terms` from first to last, and may overwrite them.
void add_rows(const Tensor& terms, const Tensor& sum) {
  switch (terms.dtype) {
    case DType::fp32:
      return add_rows_as<float>(terms, sum);
    case DType::fp64:
      return add_rows_as<double>(terms, sum);
    case DType::i32:
      return add_rows_as<uint32_t>(terms, sum);
    case DType::u8:
      return add_rows_as<std::uint8_t>(terms, sum);
    default:
      const auto floats = std::make_unique_for_overwrite<float[]>(terms.size());
      const Tensor wide = Tensor::over(floats.get(), DType::fp32, terms.rows, terms.cols);
      host::convert(terms, wide);
      add_rows_as<float>(wide, wide.row_range(0, 1));
      host::convert(wide.row_range(0, 1), sum);
  }
}

/// Runs all of one rank's transfers one at a time, in the order of submission, whatever their
/// streams and groups. That is the strictest order that NCCL could impose.
struct TransferQueue {
  Event last;  ///< Completes when all transfers submitted so far are done.
  std::atomic<int64_t> unfinished = 0;
  std::atomic<double> seconds = 0;  ///< The time spent in transfers so far.

  void add(Stream& stream, std::function<void()> transfer) {
    stream.wait(last);
    ++unfinished;
    stream.enqueue([this, transfer = std::move(transfer)] {
      const auto start = std::chrono::steady_clock::now();
      transfer();
      seconds += seconds_since(start);
      --unfinished;
    });
    last = stream.record();
  }
};

/// Implements collectives with point-to-point messages, because MPI's own reductions lack 16-bit
/// floats, take int counts and guarantee no order. Each member sums its part in rank order, in at
/// least fp32.
class MpiCommunicator final : public Communicator {
 public:
  /// Collective among the members.
  MpiCommunicator(World& world, TransferQueue& queue, const Group& group)
      : Communicator(position_in(group, world.rank()), narrow(std::ssize(group))),
        activity_(world.activity()),
        queue_(queue),
        members_(describe(group)) {
    const Activity::Wait wait(activity_, "connecting " + members_);
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    MPI_Comm_group(mpi_communicator(world), &all);
    check_mpi(MPI_Group_incl(all, size(), group.data(), &members), "MPI_Group_incl");
    check_mpi(MPI_Comm_create_group(mpi_communicator(world), members, 0, &communicator_),
              "MPI_Comm_create_group");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Group_free(&members);
    MPI_Group_free(&all);
  }

  ~MpiCommunicator() override {
    if (!activity_.abandoned()) MPI_Comm_free(&communicator_);
  }

 private:
  Requests begin(Operation operation) const {
    return {activity_, communicator_, fmt::format("{} among {}", name_of(operation), members_)};
  }

  /// Parts are equal except in an all-reduce, where the last ones may be shorter.
  Tensor part_of(const Tensor& whole, int member) const {
    const int64_t count = divide_up(whole.cols, size());
    return clipped(whole, member * count, count);
  }

  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& part) override {
    const Tensor own = operation == Operation::all_reduce ? part_of(whole, rank()) : part;
    queue_.add(stream, [this, operation, whole, own] {
      Requests requests = begin(operation);
      if (operation != Operation::all_gather) sum_parts(requests, whole, own);
      if (operation != Operation::reduce_scatter) gather_parts(requests, own, whole);
    });
  }

  void sum_parts(Requests& requests, const Tensor& whole, const Tensor& own) const {
    const int64_t longest = part_of(whole, 0).cols;
    const int64_t round = std::min(longest, divide_up(round_bytes, size() * size_of(whole.dtype)));
    const auto inbox =
        std::make_unique_for_overwrite<std::byte[]>(size() * round * size_of(whole.dtype));
    for (int64_t first = 0; first < longest; first += round) {
      const Tensor sum = clipped(own, first, round);
      const Tensor terms = Tensor::over(inbox.get(), whole.dtype, size(), sum.cols);
      for (int member = 0; member < size(); ++member) {
        const Tensor term = clipped(part_of(whole, member), first, round);
        if (member == rank()) {
          std::memcpy(terms.row_range(member, 1).data, term.data, term.bytes());
        } else {
          requests.receive(member, bytes_of(terms.row_range(member, 1)));
          requests.send(member, bytes_of(term));
        }
      }
      requests.wait();
      add_rows(terms, sum);
    }
  }

  void gather_parts(Requests& requests, const Tensor& own, const Tensor& whole) const {
    for (int member = 0; member < size(); ++member) {
      const Tensor place = part_of(whole, member);
      if (member != rank()) {
        requests.receive(member, bytes_of(place));
        requests.send(member, bytes_of(own));
      } else if (place.data != own.data) {
        std::memcpy(place.data, own.data, own.bytes());
      }
    }
    requests.wait();
  }

  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override {
    queue_.add(stream, [this, out = std::vector(sends.begin(), sends.end()),
                        in = std::vector(receives.begin(), receives.end())] {
      Requests requests = begin(Operation::exchange);
      for (const Message& message : in) requests.receive(message.peer, bytes_of(message.tensor));
      for (const Message& message : out) requests.send(message.peer, bytes_of(message.tensor));
      requests.wait();
    });
  }

  Activity& activity_;
  TransferQueue& queue_;
  std::string members_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

class MpiNetwork final : public Network {
 public:
  MpiNetwork(World& world, Device& device) : world_(world), device_(device) {}

  ~MpiNetwork() override {
    // While an exception unwinds the stack, the peers of unfinished transfers may never arrive.
    if (std::uncaught_exceptions() > 0 && !falls_idle()) world_.activity().abandon();
    try {
      device_.synchronize(queue_.last);
    } catch (const Error& error) {
      if (std::uncaught_exceptions() == 0) world_.abort(error);
    }
  }

  void start_timing() override { timing_from_ = seconds_so_far(); }
  double stop_timing() override { return seconds_so_far() - timing_from_; }

 private:
  std::unique_ptr<Communicator> create(const Group& group, Stream::Role /*role*/) override {
    device_.synchronize(queue_.last);
    return std::make_unique<MpiCommunicator>(world_, queue_, group);
  }

  double seconds_so_far() {
    device_.synchronize(queue_.last);
    return queue_.seconds;
  }

  bool falls_idle() const {
    for (auto waited = 0ms; waited < 2s && queue_.unfinished > 0; waited += 10ms) {
      std::this_thread::sleep_for(10ms);
    }
    return queue_.unfinished == 0;
  }

  World& world_;
  Device& device_;
  TransferQueue queue_;
  double timing_from_ = 0;
};

}  // namespace

std::unique_ptr<Network> make_network(World& world, Device& device) {
  return std::make_unique<MpiNetwork>(world, device);
}

}  // namespace weft
