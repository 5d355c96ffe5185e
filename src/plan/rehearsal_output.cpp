#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/units.h"
#include "plan/plan_output.h"
#include "plan/rehearsal.h"

namespace weft {

std::string rehearsal_text(const Rehearsal& rehearsal) {
  const Job& job = rehearsal.job;
  const Speed& speed = rehearsal.speed;
  const RankConditions& conditions = rehearsal.options.conditions;
  std::string text = describe_job(job);
  text += fmt::format("\nREHEARSED on {}, with {} links{}, timing {} of {} micro-batches\n",
                      rehearsal.device, conditions.free_links ? "free" : "emulated",
                      job.options.config.moe.experts == 0   ? ""
                      : conditions.routing == Routing::even ? " and even routing"
                                                            : " and skewed routing",
                      rehearsal.timed_micro_batches, job.options.micro_batches);
  for (const Rehearsal::Rank& rank : rehearsal.ranks) {
    text +=
        fmt::format("  rank {}, for stage{} {}: busy for {} of a step, in {} of device memory\n",
                    rank.rank, rank.stages.size() == 1 ? "" : "s", fmt::join(rank.stages, " "),
                    format_duration(rank.busy_seconds), format_bytes(rank.device_bytes));
  }
  text += fmt::format(
      "  {} a step, {} tokens/s, {} TFLOP/s on each rank, MFU {:.1f}%\n"
      "  pipeline bubble {:.1f}%; waiting for {}\n"
      "  The plan estimates {} a step{}.\n",
      format_duration(speed.step_seconds), format_count(speed.tokens_per_s),
      format_three_digits(speed.tflops), 100 * speed.mfu, 100 * speed.bubble,
      describe_waiting(rehearsal.exposed, speed.step_seconds),
      format_duration(rehearsal.planned.step_seconds),
      conditions.free_links ? ", with real links" : "");
  if (job.has_rows) text += "  All rows had the full length, so real steps will be shorter.\n";
  if (!rehearsal.is_finite) {
    text +=
        "  The gradients were NOT FINITE. Such values multiply faster, so expect a slower run.\n";
  }
  for (const Rehearsal::Rank& rank : rehearsal.ranks) {
    if (!rank.profile.empty()) text += '\n' + rank.profile + '\n';
  }
  return text;
}

std::string rehearsal_json(const Rehearsal& rehearsal) {
  const Speed& speed = rehearsal.speed;
  nlohmann::ordered_json json{{"step_s", speed.step_seconds},
                              {"tokens_per_s", speed.tokens_per_s},
                              {"tflops", speed.tflops},
                              {"mfu", speed.mfu},
                              {"bubble", speed.bubble},
                              {"exposed_s", nullptr},
                              {"device_bytes", rehearsal.device_bytes},
                              {"planned_step_s", rehearsal.planned.step_seconds},
                              {"finite", rehearsal.is_finite},
                              {"device", rehearsal.device},
                              {"ranks", rehearsal.job.options.layout.ranks()},
                              {"micro_batch", rehearsal.job.options.micro_batch},
                              {"micro_batches", rehearsal.job.options.micro_batches},
                              {"timed_micro_batches", rehearsal.timed_micro_batches}};
  for (const Purpose purpose : all_purposes) {
    json["exposed_s"][std::string(name_of(purpose))] = rehearsal.exposed[purpose];
  }
  for (const Rehearsal::Rank& rank : rehearsal.ranks) {
    json["rehearsed"].push_back({{"rank", rank.rank},
                                 {"stages", rank.stages},
                                 {"steps", rank.steps},
                                 {"busy_s", rank.busy_seconds},
                                 {"device_bytes", rank.device_bytes}});
    if (!rank.profile.empty()) json["rehearsed"].back()["profile"] = rank.profile;
  }
  return json.dump() + '\n';
}

}  // namespace weft
