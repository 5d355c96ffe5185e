#include "plan/timeline.h"

#include <algorithm>
#include <utility>

#include "kernels/dry_listener.h"
#include "plan/rates.h"

namespace weft {
namespace {

using Role = Stream::Role;

class Timeline final : public DryListener {
 public:
  Timeline(const Job& job, int stage, const Arena& arena)
      : job_(job),
        arena_(arena),
        stage_(stage),
        purposes_(Mesh(job.options.layout, job.rank_of_stage(stage))),
        tasks_(tasks_of(job, stage)) {}

  /// Resets the counts, but keeps the work that is still queued on the streams.
  void begin_step() {
    result_ = {};
    mark_ = now();
  }

  StageTimeline end_step() {
    expect(result_.passes.size() == tasks_.size(), "a region for each pass");
    result_.after = now() - mark_;
    return result_;
  }

  void communicate(const Group& group, const Call& call) {
    const CallCost cost =
        groups_.try_emplace(call.group, job_, stage_, group).first->second.cost_of(call);
    const Purpose purpose = purposes_.of(group, call.role, call.operation,
                                         regions_.empty() ? std::string_view() : regions_.back());
    LinkBytes& sent = result_.traffic.by_purpose[purpose];
    sent.node += cost.sent.node;
    sent.network += cost.sent.network;
    if (purpose == Purpose::pipeline) {
      result_.handover = std::max(result_.handover, cost.seconds);
    } else {
      enqueue(call.role, cost.seconds);
      last_purposes_[call.role] = purpose;
    }
    const int channels = channels_of(job_.machine, job_.rank_of_stage(stage_), group, call);
    const double drag = drag_of(job_, channels) * cost.seconds;
    clock(Role::compute) += drag;
    owed_drag_ += drag;
  }

 private:
  /// The state behind an Event's handle.
  struct Moment {
    double time;
    Purpose purpose;
  };

  bool simulates_hopper() const override { return is_hopper(job_.machine.capability); }
  void expect_shape(const KernelShape& shape) override { next_shape_ = shape; }

  void launch(Role role, std::string_view kernel, Cost cost) override {
    const KernelShape shape = std::exchange(next_shape_, {});
    if (role == Role::upload || role == Role::download) {
      (role == Role::upload ? result_.traffic.from_host : result_.traffic.to_host) += cost.bytes;
      return enqueue(role, offload_seconds(job_.machine, cost.bytes));
    }
    const double seconds = kernel_seconds(job_, kernel, cost, shape);
    enqueue(role, seconds);
    if (role != Role::compute) return;
    owed_drag_ = 0;
    result_.kernels[static_cast<int>(kind_of(kernel))] += seconds;
    if (!regions_.empty() && regions_.front() == "forward") {
      result_.forward_kernels[tasks_.at(result_.passes.size()).virtual_stage] += seconds;
    }
  }

  void work_on_host(Cost cost) override {
    // The update needs the gradients' norm, whose copy to the host queues behind all downloads.
    host_ = std::max(host_, clock(Role::download));
    host_ += static_cast<double>(cost.bytes) / job_.machine.host_bandwidth;
  }

  Event record(Role role) override {
    const Purpose purpose = last_purposes_.try_emplace(role, Purpose::offload).first->second;
    return {std::make_shared<Moment>(Moment{clock(role), purpose})};
  }
  void wait(Role role, const Event& event) override {
    const Moment& moment = moment_of(event);
    // A call that no kernel overlaps slows none, so its drag is part of the wait for it.
    if (role == Role::compute && moment.time > now()) {
      result_.exposed[moment.purpose] += moment.time - now() + std::exchange(owed_drag_, 0);
    }
    clock(role) = std::max(clock(role), moment.time);
  }
  void synchronize(const Event& event) override { host_ = std::max(host_, moment_of(event).time); }

  // The outermost regions are the schedule's passes.
  void open_region(std::string_view name) override {
    regions_.push_back(name);
    if (regions_.size() > 1 || !result_.passes.empty()) return;
    result_.before = now() - mark_;
    mark_ = now();
    result_.saved_bytes = -arena_.live_bytes();
  }

  void close_region() override {
    regions_.pop_back();
    if (!regions_.empty()) return;
    if (result_.passes.empty()) result_.saved_bytes += arena_.live_bytes();
    result_.passes.emplace(tasks_.at(result_.passes.size()), now() - mark_);
    mark_ = now();
  }

  void enqueue(Role role, double seconds) {
    clock(role) = std::max(clock(role), host_) + seconds;
    host_ += launch_seconds(job_.machine);
    if (role == Role::compute && !job_.machine.gpu) host_ = clock(role);
  }

  static const Moment& moment_of(const Event& event) {
    return *static_cast<Moment*>(event.handle.get());
  }
  double& clock(Role role) { return streams_[static_cast<int>(role)]; }
  double now() { return std::max(host_, clock(Role::compute)); }

  const Job& job_;
  const Arena& arena_;
  int stage_;
  Purposes purposes_;
  std::map<int, WorstGroup> groups_;
  std::vector<Task> tasks_;
  std::vector<std::string_view> regions_;
  KernelShape next_shape_;
  std::map<Role, Purpose> last_purposes_;
  double owed_drag_ = 0;  ///< That of the calls since the last kernel.
  double host_ = 0;
  std::array<double, Stream::role_count> streams_{};  ///< The time at which each becomes idle.
  double mark_ = 0;                                   ///< Time up to here is in `result_`.
  StageTimeline result_;
};

}  // namespace

LinkBytes StepTraffic::total() const {
  LinkBytes sum;
  for (const LinkBytes& bytes : by_purpose.values) {
    sum.node += bytes.node;
    sum.network += bytes.network;
  }
  return sum;
}

std::vector<Task> tasks_of(const Job& job, int stage) {
  std::vector<Task> tasks;
  for (const Action& action :
       training_schedule(job.options.layout, stage, narrow(job.options.micro_batches))) {
    if (!action.is_exchange()) tasks.push_back(action.task);
  }
  return tasks;
}

StageTimeline time_stage(const Job& job, int stage, int64_t device_chunks) {
  EngineOptions options = job.options;
  options.device_chunks = device_chunks;
  // Without a pool, an all-to-all would wait for the work that is meant to cover it.
  if (options.layout.dispatch_ranks() > 1) options.expert_pool_bytes = 0;

  Device device(job.dry_device());
  Timeline timeline(job, stage, device.arena(Space::device));
  listen_to(device, timeline);
  const int rank = job.rank_of_stage(stage);
  CountingNetwork network(
      rank, [&](const Group& group, const Call& call) { timeline.communicate(group, call); });
  Engine engine(std::move(options), rank, device, network);
  // The host's update waits for gradients that the previous step is still offloading, and frozen
  // weights are cast to fp8 only in the first step.
  if (engine.store().summary().host_chunks > 0 || job.options.keeps_frozen_fp8_weights())
    compute_dry_gradients(engine);
  device.compute().synchronize();

  timeline.begin_step();
  engine.store().update({});
  compute_dry_gradients(engine);
  return timeline.end_step();
}

}  // namespace weft
