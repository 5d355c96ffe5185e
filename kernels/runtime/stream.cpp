#include "kernels/stream.h"

#include "kernels/dry_listener.h"
#include "kernels/lap_clock.h"
#include "kernels/runtime/state.h"

namespace weft {
namespace {

std::string_view transfer_name(Stream::Role role) {
  if (role == Stream::Role::upload) return "upload";
  return role == Stream::Role::download ? "download" : "transfer";
}

}  // namespace

Stream::Stream(Device& device, Role role) : device_(device), role_(role) {
  if (!device.dry()) native_ = device.state().backend->native_stream(role);
}

Stream::~Stream() {}  // The back end owns the native stream.

Buffer Stream::allocate(DType dtype, int64_t rows, int64_t cols) const {
  return device_.arena(Space::device).allocate(dtype, rows, cols);
}

Event Stream::record() {
  if (Device::State& state = device_.state(); state.backend) {
    Event event = state.backend->record(role_);
    state.sharing.note_record(role_, event);
    if (state.lap_clock != nullptr) state.lap_clock->note_record(role_, event);
    return event;
  }
  DryListener* listener = listener_of(device_);
  return listener != nullptr ? listener->record(role_) : Event{};
}

void Stream::wait(const Event& event) {
  if (!event.handle) return;
  if (DryListener* listener = listener_of(device_)) listener->wait(role_, event);
  Device::State& state = device_.state();
  if (role_ == Role::compute) state.sharing.note_wait(event);
  if (state.lap_clock != nullptr && role_ == Role::compute) return state.lap_clock->wait(event);
  if (state.backend) state.backend->wait(role_, event, state.wait_check);
}

void Stream::synchronize() { device_.synchronize(record()); }

void Stream::transfer(const Tensor& from, const Tensor& to) {
  expect(from.dtype == to.dtype && from.rows == to.rows && from.cols == to.cols,
         "a transfer between tensors of one shape and type");
  if (from.size() == 0) return;
  const Launch launch(*this, transfer_name(role_), {.bytes = from.bytes()});
  if (launch.dry() || (from.data == to.data && from.stride == to.stride)) return;
  device_.state().backend->transfer(role_, from, to);
}

void Stream::enqueue(std::function<void()> work) {
  if (!device_.dry()) device_.state().backend->enqueue(role_, std::move(work));
}

}  // namespace weft
