#include "kernels/device.h"

#include <cstdio>
#include <utility>

#include "kernels/cpu_vectors.h"
#include "kernels/determinism.h"
#include "kernels/dry_listener.h"
#include "kernels/node.h"
#include "kernels/runtime/state.h"
#include "kernels/warnings.h"

namespace weft {
namespace {

constexpr std::chrono::seconds patience_at_exit{3};

Arena::SlabSource slabs_from(Backend* backend, Space space) {
  if (backend == nullptr) return {};
  return [=](int64_t bytes) { return backend->allocate(space, bytes); };
}

}  // namespace

Device::State::State(const DeviceOptions& device_options)
    : options(device_options),
      host_threads(options.dry ? 1 : threads_for_rank(options.node_ranks)),
      print_warning([](const std::string& line) { fmt::print(stderr, "{}\n", line); }),
      backend(options.dry ? nullptr : open_backend(options, host_threads)),
      device_arena(slabs_from(backend.get(), Space::device)),
      host_arena(slabs_from(backend.get(), Space::host)) {
  if (!backend) return;
  cpu_vectors();  // A bad setting is refused here, and not in the middle of a step.
  kokkos.emplace(backend->gpu_number(), backend->native_stream(Stream::Role::compute),
                 host_threads);
}

Device::Device(const DeviceOptions& options) {
  expect(options.dry || options.gpu == built_for_gpu(), "a real device of this build's kind");
  expect(options.node_rank >= 0 && options.node_ranks > 0, "a rank on a node");
  state_ = std::make_unique<State>(options);
  for (int role = 0; role < Stream::role_count; ++role) {
    state_->streams[role].emplace(*this, static_cast<Stream::Role>(role));
  }
  state_->profile.emplace(*this);
  if (dry()) return;
  state_->multiplier = kernels::open_multiplier(*this);
  state_->attender = kernels::open_attender(*this);
}

Device::~Device() {
  // A collective whose peer is gone never ends. Freeing what it uses would hang or crash, so that
  // is left to the end of the process.
  if (state_->backend && !state_->backend->settle(patience_at_exit)) {
    [[maybe_unused]] const State* abandoned = state_.release();
  }
}

const DeviceOptions& Device::options() const { return state_->options; }

std::string Device::name() const {
  if (dry()) return options().gpu ? "GPU, dry run" : "CPU, dry run";
  return state_->backend->name();
}

std::string Device::gpu_id() const { return dry() ? std::string() : state_->backend->gpu_id(); }

int Device::host_threads() const { return state_->host_threads; }

int64_t Device::free_bytes() const { return dry() ? no_limit : state_->backend->free_bytes(); }

double Device::peak_flops(DType dtype) const {
  return dry() ? 0 : state_->backend->peak_flops(dtype);
}

Arena& Device::arena(Space space) {
  return space == Space::device ? state_->device_arena : state_->host_arena;
}

Stream& Device::stream(Stream::Role role) { return *state_->streams[static_cast<int>(role)]; }

Profile& Device::profile() { return *state_->profile; }

void Device::synchronize(const Event& event) {
  if (!event.handle) return;
  if (DryListener* listener = listener_of(*this)) listener->synchronize(event);
  if (!dry()) state_->backend->synchronize(event, state_->wait_check);
}

void Device::synchronize() {
  for (std::optional<Stream>& stream : state_->streams) stream->synchronize();
}

void Device::set_wait_check(std::function<void()> check) { state_->wait_check = std::move(check); }

DeterministicScope::DeterministicScope(Device& device)
    : device_(device),
      was_deterministic_(std::exchange(device.state().options.deterministic, true)) {}

DeterministicScope::~DeterministicScope() {
  device_.state().options.deterministic = was_deterministic_;
}

void warn_once(Device& device, const std::string& text) {
  if (device.state().warnings.insert(text).second) device.state().print_warning("warning: " + text);
}

void send_warnings_to(Device& device, std::function<void(const std::string&)> print) {
  device.state().print_warning = std::move(print);
}

const portable::Runtime& portable::runtime_of(Device& device) {
  expect(!device.dry(), "no kernel to run on a dry device");
  return *device.state().kokkos;
}

}  // namespace weft
