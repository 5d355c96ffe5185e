// A save has three phases: all ranks create the shards, each writes its values, and rank 0
// publishes. The last two may run on a thread; MPI and HDF5 are called only between phases.
#include "checkpoint/writer.h"

#include <future>

#include "base/clock.h"
#include "checkpoint/folders.h"
#include "checkpoint/host_copy.h"
#include "checkpoint/reduce.h"
#include "checkpoint/shard_files.h"
#include "checkpoint/tiling.h"
#include "checkpoint/value_writer.h"

namespace weft {

using namespace checkpoint;

namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

int64_t buffer_values(const CheckpointOptions& options, const std::vector<Segment>& segments) {
  if (options.off()) return 0;
  return options.async ? snapshot_values(segments) : streaming_values(segments);
}

}  // namespace

class CheckpointWriter::Impl {
 public:
  Impl(World& world, Device& device, const RunLock& run, CheckpointOptions options,
       std::vector<NamedTensor> tensors)
      : world_(world), device_(device), run_(run), options_(options) {
    index_.layout = layout_for(std::move(tensors), options.shard_bytes);
  }

  ~Impl() { abandon(); }

  void reserve(const std::vector<Segment>& segments) {
    const int64_t values = buffer_values(options_, segments);
    if (values <= buffer_.size()) return;
    expect(phase_ == Phase::idle, "no save while its buffer is replaced");
    buffer_ = {};
    buffer_ = device_.arena(Space::host).allocate(DType::fp32, 1, values);
  }

  double save(const CheckpointState& state, const std::vector<Segment>& segments, bool keep) {
    expect(!options_.off(), "no save when checkpoints are off");
    device_.synchronize();  // The step's own work is no part of the stall.
    const Clock::time_point called = Clock::now();
    advance(true);
    started_ = Clock::now();
    report_ = {.step = state.step, .folder = checkpoint_folder(run_.run_dir(), state.step)};
    keep_ = keep || options_.is_milestone(state.step);
    attempt([&] {
      if (is_new_step()) begin(state, segments);
    });
    if (!options_.async) advance(true);
    return seconds_since(called);
  }

  std::vector<SaveReport> collect(bool wait) {
    advance(wait);
    return std::exchange(published_, {});
  }

 private:
  enum class Phase { idle, writing, publishing };

  bool leads() const { return world_.rank() == 0; }

  /// Runs a part of the current save, and counts its time as a stall.
  void attempt(const std::function<void()>& part) {
    const Clock::time_point start = Clock::now();
    try {
      part();
    } catch (const AgreedError& error) {
      abandon();
      throw AgreedError(error.code(), fmt::format("the checkpoint of step {} failed: {}",
                                                  report_.step, error.what()));
    }
    report_.stall_seconds += seconds_since(start);
  }

  bool is_new_step() {
    bool present = false;
    world_.agree([&] {
      if (!leads()) return;
      run_.confirm();
      present = fs::exists(report_.folder);
      if (present && keep_) protect_from_pruning(report_.folder);
    });
    return !world_.any(present);
  }

  void begin(const CheckpointState& state, const std::vector<Segment>& segments) {
    check_tiling(world_, index_.layout, segments);
    unpublished_ = world_.broadcast(unpublished_name(report_.folder));
    index_.headers = create_shards(world_, unpublished_, index_.layout.shards());
    world_.agree([&] {
      if (leads()) index_.state = state;
      index_.state.format_version = checkpoint_format_version;
      reserve(segments);
      if (!options_.async) return write_values(segments);
      task_ = std::async(std::launch::async, &Impl::write_values, this,
                         take_snapshot(device_, segments, buffer_));
    });
    phase_ = Phase::writing;
  }

  /// Off the main thread, the segments are all in host memory.
  void write_values(const std::vector<Segment>& segments) {
    ValueWriter writer(unpublished_, index_, cancelled_);
    stream_through(device_, segments, buffer_, [&](const Segment& piece) { writer.write(piece); });
    index_.block_checksums = writer.finish();
  }

  void advance(bool wait) {
    while (phase_ != Phase::idle) {
      const Phase before = phase_;
      attempt([&] {
        if (wait || !world_.any(task_is_running())) end_phase();
      });
      if (phase_ == before) return;
      if (phase_ == Phase::idle) published_.push_back(report_);
    }
  }

  bool task_is_running() const {
    return task_.valid() && task_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  }

  void end_phase() {
    world_.agree([&] {
      if (task_.valid()) task_.get();
    });
    if (phase_ == Phase::publishing) return conclude();
    reduce_in_place(world_, index_.block_checksums, MPI_UINT32_T, MPI_BXOR);
    world_.agree([&] {
      if (!leads()) return;
      task_ = std::async(std::launch::async, &Impl::publish_with, this, encode_index(index_));
    });
    phase_ = Phase::publishing;
  }

  void publish_with(const std::string& index_bytes) {
    File index(unpublished_ / index_name, File::Mode::create);
    index.write(0, index_bytes);
    index.sync();
    if (keep_) protect_from_pruning(unpublished_);
    run_.confirm();
    publish(unpublished_, report_.folder);
    index_file_bytes_ = std::ssize(index_bytes);
    published_after_ = seconds_since(started_);
    prune_checkpoints(run_.run_dir(), options_);
  }

  void conclude() {
    world_.max(std::span(&index_file_bytes_, 1));
    world_.max(std::span(&published_after_, 1));
    report_.bytes =
        std::exchange(index_file_bytes_, 0) + index_.layout.shards().total * value_bytes;
    for (const int64_t header : index_.headers.bytes) report_.bytes += header;
    report_.total_seconds = std::exchange(published_after_, 0);
    unpublished_.clear();
    phase_ = Phase::idle;
  }

  void abandon() noexcept {
    cancelled_ = true;
    task_ = {};  // Waits for the thread.
    cancelled_ = false;
    std::error_code ignored;  // The next start clears what is left.
    if (leads() && !unpublished_.empty()) fs::remove_all(unpublished_, ignored);
    unpublished_.clear();
    phase_ = Phase::idle;
  }

  World& world_;
  Device& device_;
  const RunLock& run_;
  CheckpointOptions options_;
  Buffer buffer_;
  std::vector<SaveReport> published_;

  // The current save. While the task runs, the main thread changes only the report's stall.
  Phase phase_ = Phase::idle;
  Index index_;
  SaveReport report_;
  bool keep_ = false;
  fs::path unpublished_;
  Clock::time_point started_;
  int64_t index_file_bytes_ = 0;
  double published_after_ = 0;
  std::atomic<bool> cancelled_ = false;
  std::future<void> task_;
};

CheckpointWriter::CheckpointWriter(World& world, Device& device, const RunLock& run,
                                   CheckpointOptions options, std::vector<NamedTensor> tensors)
    : impl_(std::make_unique<Impl>(world, device, run, options, std::move(tensors))) {}

CheckpointWriter::~CheckpointWriter() = default;

int64_t CheckpointWriter::host_bytes(const CheckpointOptions& options,
                                     const std::vector<Segment>& segments) {
  return buffer_values(options, segments) * value_bytes;
}

void CheckpointWriter::reserve(const std::vector<Segment>& segments) { impl_->reserve(segments); }

double CheckpointWriter::save(const CheckpointState& state, const std::vector<Segment>& segments,
                              bool keep_for_good) {
  return impl_->save(state, segments, keep_for_good);
}

std::vector<SaveReport> CheckpointWriter::poll() { return impl_->collect(false); }
std::vector<SaveReport> CheckpointWriter::finish() { return impl_->collect(true); }

}  // namespace weft
