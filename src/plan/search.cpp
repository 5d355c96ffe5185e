#include "plan/search.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "base/units.h"
#include "plan/screening.h"

namespace weft {
namespace {

constexpr size_t most_ranked = 8;
constexpr double slowest_ranked = 1.5;  // As a multiple of the best step time.
constexpr int64_t most_dry_runs = 400;

bool same_mesh(const Choice& a, const Choice& b) {
  const auto mesh = [](const Layout& x) {
    return std::tie(x.pipeline, x.context, x.tensor, x.expert, x.expert_tensor);
  };
  return mesh(a.layout) == mesh(b.layout);
}

/// Whether `a` has the mesh of `b` and saves at least as much memory in every other key.
bool is_thriftier(const Choice& a, const Choice& b) {
  return same_groups(a, b) && a.layout.virtual_stages <= b.layout.virtual_stages &&
         a.micro_batch <= b.micro_batch && a.zero >= b.zero && a.recompute >= b.recompute;
}

/// Whether `a` can only be slower than `b`. Smaller micro-batches and fewer virtual stages may also
/// be faster, so those keys must be equal.
bool only_saves_memory(const Choice& a, const Choice& b) {
  return is_thriftier(a, b) && a.layout.virtual_stages == b.layout.virtual_stages &&
         a.micro_batch == b.micro_batch;
}

/// A lower bound on a choice's step time, and whether it comes from simulating the schedule.
using TimeBound = std::tuple<double, const Choice*, bool>;

class Search {
 public:
  Search(const Job& job, const SearchSpace& space)
      : job_(job),
        global_batch_(space.global_batch),
        slowest_(space.only_best ? 1 : slowest_ranked),
        screening_(job.options.config) {}

  /// Tries the choices from the most promising down, until no other could enter the ranking.
  void run(const std::vector<Choice>& choices) {
    result_.considered += std::ssize(choices);
    std::priority_queue<TimeBound, std::vector<TimeBound>, std::greater<>> queue;
    const Choice* previous = nullptr;
    int64_t limit = 0;
    for (const Choice& choice : choices) {
      apply(choice, global_batch_, job_.options);
      // NCCL's buffers, and so the limit, depend only on the groups.
      if (previous == nullptr || !same_groups(*previous, choice)) limit = job_.limit().bytes;
      previous = &choice;
      const Prospect prospect = screening_.judge(job_);
      if (prospect.device_bytes > static_cast<double>(limit)) continue;
      queue.emplace(prospect.step_seconds, &choice, false);
    }

    too_large_.clear();
    const int64_t last_dry_run = result_.dry_runs + most_dry_runs;
    while (!queue.empty()) {
      const auto [seconds, choice, was_simulated] = queue.top();
      queue.pop();
      if (seconds >= time_to_beat(*choice) || is_settled(*choice)) continue;
      result_.gave_up = result_.dry_runs >= last_dry_run && !result_.ranking.empty();
      if (result_.gave_up) break;
      apply(*choice, global_batch_, job_.options);
      if (was_simulated) {
        try_out(*choice);
      } else {
        queue.emplace(screening_.simulate_step(job_), choice, true);
      }
    }
  }

  /// The ranking is based on shortened steps, so its winner must be confirmed by a full plan.
  std::optional<SearchResult> finish() {
    std::vector<RankedChoice>& ranking = result_.ranking;
    for (; !ranking.empty(); ranking.erase(ranking.begin())) {
      apply(ranking[0].choice, global_batch_, job_.options);
      result_.best = plan_job(job_);
      if (!result_.best.fits()) continue;
      ranking[0].speed = result_.best.speed;
      ranking[0].device_bytes = result_.best.device_bytes;
      const double slowest = slowest_ranked * ranking[0].speed.step_seconds;
      std::erase_if(ranking, [&](const auto& row) { return row.speed.step_seconds > slowest; });
      ranking.resize(std::min(ranking.size(), most_ranked));
      return result_;
    }
    return std::nullopt;
  }

 private:
  double time_to_beat(const Choice& choice) const {
    const std::vector<RankedChoice>& ranking = result_.ranking;
    if (ranking.empty()) return std::numeric_limits<double>::infinity();
    double seconds = slowest_ * ranking[0].speed.step_seconds;
    for (size_t place = 0; place < ranking.size(); ++place) {
      if (place + 1 == most_ranked || same_mesh(ranking[place].choice, choice)) {
        seconds = std::min(seconds, ranking[place].speed.step_seconds);
      }
    }
    return seconds;
  }

  bool is_settled(const Choice& choice) const {
    const auto needs_less = [&](const Choice& other) { return is_thriftier(other, choice); };
    const auto is_faster = [&](const Choice& other) { return only_saves_memory(choice, other); };
    return std::ranges::any_of(too_large_, needs_less) || std::ranges::any_of(timed_, is_faster);
  }

  void try_out(const Choice& choice) {
    ++result_.dry_runs;
    // Once a pipeline is full, more micro-batches need no more memory.
    const int stages = choice.layout.pipeline;
    Job shortened = job_;
    if (job_.options.micro_batches > 3 * stages) shortened.options.micro_batches = 2 * stages;

    std::vector<MemoryPlan> memory;
    std::vector<int64_t> device_chunks(stages, std::numeric_limits<int64_t>::max());
    const auto fits_up_to = [&](int end) {
      for (int stage = narrow(std::ssize(memory)); stage < end; ++stage) {
        const MemoryPlan& plan =
            memory.emplace_back(shortened.memory_of_rank(job_.rank_of_stage(stage)));
        device_chunks[stage] = plan.device_chunks;
        if (plan.device_bytes <= job_.limit().bytes &&
            plan.routing_room().value_or(least_routing_room) >= least_routing_room) {
          continue;
        }
        too_large_.push_back(choice);
        return false;
      }
      return true;
    };
    // The first stage is the likeliest not to fit. Without offload, the speed does not depend on
    // the other stages' memory, so they are checked only if the choice is fast.
    const bool offloads = choice.placement != Placement::device;
    if (!fits_up_to(offloads ? stages : 1)) return;
    const Speed speed = estimate_speed(job_.within(memory), device_chunks);
    const bool is_fast = speed.step_seconds < time_to_beat(choice);
    if (is_fast && !fits_up_to(stages)) return;
    // With offload, a thriftier choice may be faster, so only choices without it rule others out.
    if (std::ranges::all_of(memory, [](const auto& plan) { return plan.store.host_chunks == 0; })) {
      timed_.push_back(choice);
    }
    const std::optional<int64_t> host_bytes = job_.machine.host_bytes;
    if (!is_fast || (host_bytes && job_.node_bytes(memory) > *host_bytes)) return;
    enter({choice, speed, std::ranges::max(memory, {}, &MemoryPlan::device_bytes).device_bytes});
  }

  void enter(const RankedChoice& entry) {
    std::vector<RankedChoice>& ranking = result_.ranking;
    std::erase_if(ranking, [&](const auto& row) { return same_mesh(row.choice, entry.choice); });
    const auto slower = std::ranges::find_if(ranking, [&](const RankedChoice& row) {
      return row.speed.step_seconds > entry.speed.step_seconds;
    });
    ranking.insert(slower, entry);
  }

  Job job_;
  int64_t global_batch_;
  double slowest_;
  Screening screening_;
  std::vector<Choice> too_large_;
  std::vector<Choice> timed_;
  SearchResult result_;
};

}  // namespace

SearchResult search_layouts(const Job& job, const SearchSpace& space) {
  std::vector<Choice> choices = list_choices(job, space);
  Search search(job, space);
  search.run(choices);
  std::optional<SearchResult> result = search.finish();
  if (!result && job.options.memory.placement == Placement::device &&
      !space.fixed_keys.contains("memory.placement")) {
    Job offloading = job;
    offloading.options.memory.placement = Placement::automatic;
    choices = list_choices(offloading, space);
    search.run(choices);
    result = search.finish();
  }
  if (result) return *result;
  const char* also = space.fixed_keys.empty() ? "" : ", or fewer fixed layout keys";
  if (choices.empty()) {
    refuse("no layout divides this model among {}. Try another number of ranks{}",
           format_count(space.ranks, "rank"), also);
  }
  refuse(
      "no layout on {} fits the memory. Try more ranks, more memory, a lower "
      "data.sequence-length{}",
      format_count(space.ranks, "rank"), also);
}

}  // namespace weft
