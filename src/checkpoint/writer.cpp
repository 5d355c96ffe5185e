// The main thread creates the shards with parallel HDF5 and takes a snapshot of the values. All the
// rest of a save is one task, which runs on a thread of its own if the save is asynchronous.
#include "checkpoint/writer.h"

#include <algorithm>
#include <exception>
#include <future>
#include <numeric>

#include "base/clock.h"
#include "checkpoint/exchange.h"
#include "checkpoint/folders.h"
#include "checkpoint/linked_files.h"
#include "checkpoint/reader.h"
#include "checkpoint/shard_files.h"
#include "checkpoint/tiling.h"

namespace weft {

using namespace checkpoint;

namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

int64_t snapshot_values(const CheckpointOptions& options, const std::vector<Segment>& segments) {
  if (!options.async) return 0;
  int64_t total = 0;
  for (const Segment& segment : segments) total += segment.box.size();
  return total;
}

/// The rank whose writes this rank reads back. It lies halfway round the ranks in the order of
/// their hosts, and so on another node unless one node has most of the ranks.
int rank_to_read_back(const World& world) {
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return world.host_of(rank); });
  const auto position = std::ranges::find(ranks, world.rank()) - ranks.begin();
  return ranks[(position + world.size() / 2) % world.size()];
}

}  // namespace

class CheckpointWriter::Impl {
 public:
  Impl(World& world, Device& device, const RunLock& run, CheckpointOptions options,
       std::vector<NamedTensor> tensors)
      : world_(world),
        device_(device),
        run_(run),
        options_(options),
        group_(world),
        rank_to_read_back_(rank_to_read_back(world)),
        index_{.layout = layout_for(std::move(tensors), options.shard_bytes)} {
    check_same_layout(world, index_.layout);
  }

  void reserve(const std::vector<Segment>& segments) {
    const int64_t values = exchange_values() + snapshot_values(options_, segments);
    if (options_.off() || values <= buffer_.size()) return;
    expect(!task_.valid(), "no save while its buffer is replaced");
    buffer_ = {};
    buffer_ = device_.arena(Space::host).allocate(DType::fp32, 1, values);
  }

  double save(const CheckpointState& state, const std::vector<Segment>& segments, bool keep) {
    expect(!options_.off(), "no save when checkpoints are off");
    device_.synchronize();  // The step's own work is no part of the stall.
    const Clock::time_point called = Clock::now();
    end_save();
    started_ = Clock::now();
    report_ = {.step = state.step, .folder = checkpoint_folder(run_.run_dir(), state.step)};
    keep_ = keep || options_.is_milestone(state.step);
    naming_the_step([&] {
      if (is_new_step()) begin(state, segments);
    });
    // A save that failed after its rename has left a folder that may not be readable.
    if (!task_.valid() && failure_ && failed_step_ == state.step) throw AgreedError(*failure_);
    if (!options_.async) end_save();
    return seconds_since(called);
  }

  std::vector<SaveReport> collect(bool wait) {
    if (task_.valid() && (wait || !world_.any(task_is_running()))) end_save();
    return std::exchange(published_, {});
  }

 private:
  bool leads() const { return world_.rank() == 0; }

  int64_t exchange_values() const {
    return exchange_buffer_values(index_.layout.shards().total, world_.size());
  }

  bool task_is_running() const {
    return task_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  }

  /// Runs a collective part of the current save, and cleans up if it fails.
  void naming_the_step(const std::function<void()>& part) {
    try {
      part();
    } catch (const AgreedError& error) {
      if (leads()) remove_unpublished();
      failed_step_ = report_.step;
      failure_.emplace(error.code(), fmt::format("the checkpoint of step {} failed: {}",
                                                 report_.step, error.what()));
      throw AgreedError(*failure_);
    }
  }

  void remove_unpublished() {
    std::error_code ignored;  // The next start clears what is left.
    if (!unpublished_.empty()) fs::remove_all(unpublished_, ignored);
  }

  bool is_new_step() {
    bool present = false;
    world_.agree([&] {
      if (!leads()) return;
      run_.confirm();
      present = path_exists(report_.folder);
      if (present && keep_) protect_from_pruning(report_.folder);
    });
    return !world_.any(present);
  }

  void begin(const CheckpointState& state, const std::vector<Segment>& segments) {
    check_tiling(world_, index_.layout, segments);
    unpublished_ = world_.broadcast(unpublished_name(report_.folder));
    index_.headers = create_shards(world_, unpublished_, index_.layout.shards());
    Stream& download = device_.stream(Stream::Role::download);
    world_.agree([&] {
      if (leads()) index_.state = state;
      index_.state.format_version = checkpoint_format_version;
      reserve(segments);
      owned_ = OwnedValues(index_.layout, segments);
      if (!options_.async) return;
      const int64_t used = exchange_values();
      owned_.take_snapshot(download, buffer_.col_range(used, buffer_.cols - used));
    });
    task_ = options_.async ? std::async(std::launch::async, &Impl::complete, this, nullptr)
                           : std::async(std::launch::deferred, &Impl::complete, this, &download);
  }

  void end_save() {
    if (!task_.valid()) return;
    naming_the_step([&] { world_.agree([&] { task_.get(); }); });
    world_.max(std::span(&report_.bytes, 1));
    world_.max(std::span(&report_.total_seconds, 1));
    published_.push_back(report_);
    failure_.reset();
  }

  /// The task. No rank starts a part before all have finished the one before, and if one fails,
  /// all stop there and that one throws.
  void complete(Stream* download) {
    std::exception_ptr failure;
    const auto on_all_ranks = [&](const std::function<void()>& part) {
      if (group_.any(failure != nullptr)) return;
      try {
        part();
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
    };
    on_all_ranks([&] {
      index_.block_checksums =
          exchange_and_write(group_, owned_, download, buffer_, unpublished_, index_);
    });
    on_all_ranks([&] {
      group_.all_reduce(index_.block_checksums, MPI_BXOR);
      if (leads()) write_index_and_publish();
    });
    // It is published first, so that a job that is killed in this check still leaves its work.
    bool damaged = false;
    if (!has_read_back_) on_all_ranks([&] { read_back(damaged); });
    report_.total_seconds = seconds_since(started_);
    const bool withdraw = group_.any(damaged);
    on_all_ranks([&] {
      has_read_back_ = true;
      if (leads()) prune_checkpoints(run_.run_dir(), options_, index_.state);
    });
    if (withdraw && leads()) rename_path(report_.folder, unpublished_);
    if (failure) std::rethrow_exception(failure);
  }

  void write_index_and_publish() {
    const std::string bytes = encode_index(index_);
    {
      File index(unpublished_ / index_name, File::Mode::create);
      index.write(0, bytes);
      index.sync();
    }
    link_files(linked_files_of(index_.state), linked_files_folder(run_.run_dir()), unpublished_);
    if (keep_) protect_from_pruning(unpublished_);
    run_.confirm();
    publish(unpublished_, report_.folder);
    report_.bytes = std::reduce(index_.headers.bytes.begin(), index_.headers.bytes.end()) +
                    index_.layout.shards().total * value_bytes + std::ssize(bytes);
  }

  void read_back(bool& damaged) const {
    try {
      Checkpoint(report_.folder).verify(rank_to_read_back_, group_.size());
    } catch (const DamagedCheckpoint& error) {
      damaged = true;
      fail(
          "the file system does not return what was written to it: {}. No older checkpoint was "
          "removed. Put run.dir on another file system, or report this to its administrator.",
          error.what());
    }
  }

  World& world_;
  Device& device_;
  const RunLock& run_;
  CheckpointOptions options_;
  SaveGroup group_;
  int rank_to_read_back_;
  Buffer buffer_;  ///< The exchange's buffers, then the snapshot.
  std::vector<SaveReport> published_;
  std::optional<AgreedError> failure_;  ///< Why the latest save, of `failed_step_`, failed.
  int64_t failed_step_ = 0;

  // The current save. The main thread leaves these alone while the task runs.
  Index index_;
  OwnedValues owned_;
  SaveReport report_;
  bool keep_ = false;
  bool has_read_back_ = false;
  fs::path unpublished_;
  Clock::time_point started_;
  std::future<void> task_;  ///< It comes last, so that it ends before the rest is destroyed.
};

CheckpointWriter::CheckpointWriter(World& world, Device& device, const RunLock& run,
                                   CheckpointOptions options, std::vector<NamedTensor> tensors)
    : impl_(std::make_unique<Impl>(world, device, run, options, std::move(tensors))) {}

CheckpointWriter::~CheckpointWriter() = default;

int64_t CheckpointWriter::host_bytes(const CheckpointOptions& options,
                                     const std::vector<Segment>& segments, int64_t total_bytes,
                                     int ranks) {
  if (options.off()) return 0;
  return (exchange_buffer_values(total_bytes / value_bytes, ranks) +
          snapshot_values(options, segments)) *
         value_bytes;
}

void CheckpointWriter::reserve(const std::vector<Segment>& segments) { impl_->reserve(segments); }

double CheckpointWriter::save(const CheckpointState& state, const std::vector<Segment>& segments,
                              bool keep_for_good) {
  return impl_->save(state, segments, keep_for_good);
}

std::vector<SaveReport> CheckpointWriter::poll() { return impl_->collect(false); }
std::vector<SaveReport> CheckpointWriter::finish() { return impl_->collect(true); }

}  // namespace weft
