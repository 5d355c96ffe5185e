#include "parallel/nccl_communicator.h"

#include <exception>

namespace weft {
namespace {

ncclDataType_t type_of(const Tensor& tensor) {
  constexpr ncclDataType_t types[] = {ncclFloat32, ncclBfloat16, ncclFloat16,
                                      ncclFloat64, ncclInt32,    ncclUint8};
  expect(static_cast<size_t>(tensor.dtype) < std::size(types), "a type that NCCL knows");
  return types[static_cast<int>(tensor.dtype)];
}

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.native()); }

}  // namespace

NcclCalls::Mark NcclCalls::record(Stream& stream) {
  if (spare_.empty()) {
    cudaEvent_t created = nullptr;
    cuda::check(cudaEventCreate(&created), "create an event");
    spare_.emplace_back(created);
  }
  Mark mark = std::move(spare_.back());
  spare_.pop_back();
  cuda::check(cudaEventRecord(mark.get(), native(stream)), "record an event");
  return mark;
}

void NcclCalls::launch(Stream& stream, const std::string& name, const std::function<void()>& call) {
  poll();
  // An NCCL call blocks when it has to set up a connection, or when the GPU's queue is full.
  if (pending_.empty()) activity_.device_waits_in(name);
  Mark start = timing_ ? record(stream) : nullptr;
  call();
  pending_.push_back({&name, std::move(start), record(stream)});
}

void NcclCalls::poll() {
  for (; !pending_.empty(); pending_.pop_front()) {
    Pending& call = pending_.front();
    const cudaError_t status = cudaEventQuery(call.end.get());
    if (status == cudaErrorNotReady) return activity_.device_waits_in(*call.name);
    cuda::check(status, "finish a collective");
    if (call.start) {
      float milliseconds = 0;
      cuda::check(cudaEventElapsedTime(&milliseconds, call.start.get(), call.end.get()),
                  "time a collective");
      seconds_ += 1e-3 * milliseconds;
      spare_.push_back(std::move(call.start));
    }
    spare_.push_back(std::move(call.end));
    activity_.note_progress();
  }
  activity_.device_waits_in({});
}

double NcclCalls::stop_timing() {
  poll();
  timing_ = false;
  return std::exchange(seconds_, 0);
}

NcclCommunicator::NcclCommunicator(World& world, NcclCalls& calls, const Group& group)
    : Communicator(position_in(group, world.rank()), narrow(std::ssize(group))),
      activity_(world.activity()),
      calls_(calls),
      members_(describe(group)) {
  const Activity::Wait wait(activity_, "connecting " + members_);
  ncclUniqueId id{};
  if (rank() == 0) {
    check(ncclGetUniqueId(&id));
    for (int member = 1; member < size(); ++member) {
      world.send(group[member], std::as_bytes(std::span(id.internal)));
    }
  } else {
    world.receive(group[0], std::as_writable_bytes(std::span(id.internal)));
  }
  check(ncclCommInitRank(&communicator_, size(), id, rank()));
}

NcclCommunicator::~NcclCommunicator() {
  // While an exception unwinds the stack the peers may never arrive, and the process ends anyway.
  if (std::uncaught_exceptions() > 0) return;
  const Activity::Wait wait(activity_, "disconnecting " + members_);
  ncclCommDestroy(communicator_);
}

Error NcclCommunicator::error_from(ncclResult_t result) const {
  const bool lost = result == ncclRemoteError || result == ncclSystemError;
  return {lost ? ExitCode::lost : ExitCode::failed,
          fmt::format("NCCL failed among {}: {}. {} Set NCCL_DEBUG=WARN to learn more.", members_,
                      ncclGetErrorString(result), ncclGetLastError(communicator_))};
}

void NcclCommunicator::check(ncclResult_t result) const {
  if (result != ncclSuccess) throw error_from(result);
}

std::optional<Error> NcclCommunicator::asynchronous_error() const {
  ncclResult_t result = ncclSuccess;
  check(ncclCommGetAsyncError(communicator_, &result));
  if (result == ncclSuccess || result == ncclInProgress) return std::nullopt;
  return error_from(result);
}

void NcclCommunicator::launch(Stream& stream, Operation operation,
                              const std::function<void()>& call) {
  std::string& name = names_[operation];
  if (name.empty()) name = fmt::format("{} among {}", name_of(operation), members_);
  calls_.launch(stream, name, call);
}

void NcclCommunicator::run_collective(Stream& stream, Operation operation, const Tensor& whole,
                                      const Tensor& part) {
  launch(stream, operation, [&] {
    if (operation == Operation::all_reduce) {
      check(ncclAllReduce(whole.data, whole.data, whole.size(), type_of(whole), ncclSum,
                          communicator_, native(stream)));
    } else if (operation == Operation::reduce_scatter) {
      check(ncclReduceScatter(whole.data, part.data, part.size(), type_of(whole), ncclSum,
                              communicator_, native(stream)));
    } else {
      check(ncclAllGather(part.data, whole.data, part.size(), type_of(whole), communicator_,
                          native(stream)));
    }
  });
}

void NcclCommunicator::run_exchange(Stream& stream, std::span<const Message> sends,
                                    std::span<const Message> receives) {
  launch(stream, Operation::exchange, [&] {
    check(ncclGroupStart());
    for (const auto& [peer, tensor] : sends) {
      check(ncclSend(tensor.data, tensor.size(), type_of(tensor), peer, communicator_,
                     native(stream)));
    }
    for (const auto& [peer, tensor] : receives) {
      check(ncclRecv(tensor.data, tensor.size(), type_of(tensor), peer, communicator_,
                     native(stream)));
    }
    check(ncclGroupEnd());
  });
}

}  // namespace weft
