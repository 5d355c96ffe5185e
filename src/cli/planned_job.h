// What `weft plan` and `weft rehearse` share: a job and its machine, read without weights or data.
#pragma once

#include "cli/command.h"
#include "plan/job.h"
#include "train/setup.h"

namespace weft {

/// The options that describe the hardware. `usual_gpu` is the default of --gpu, for the help.
std::vector<Flag> machine_flags(const std::string& usual_gpu);
/// Reads a flag that counts ranks, and refuses more than a plan can simulate.
std::optional<int> rank_count(const Arguments& arguments, const char* flag);
/// Returns the machine of the chosen data sheets, with any figures that other flags override.
Machine read_machine(const Arguments& arguments, const Settings& settings, int ranks,
                     const std::string& usual_gpu);

/// Reads the deck with the defaults of the build that would run the job, which may not be this one.
Settings read_planned_settings(const Arguments& arguments, bool usually_gpu);
/// Opens only the config, so that a job can be planned before its weights are downloaded.
ModelFiles open_config(const Settings& settings);

/// `settings` are those of complete_settings().
Job make_job(const Settings& settings, const ModelConfig& config, Machine machine);
void refuse_endless(int64_t micro_batches, const ModelConfig& config);
/// Completes the settings, chooses their open keys as a run would, and makes their job.
Job read_job(const Settings& settings, const OpenModel& model, const Machine& machine, int ranks);

}  // namespace weft
