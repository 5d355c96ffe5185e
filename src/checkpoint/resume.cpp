#include "checkpoint/resume.h"

#include "checkpoint/folders.h"
#include "parallel/world.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// The result of verifying a checkpoint, which is the same on all ranks.
struct Verdict {
  fs::path folder;
  std::shared_ptr<Checkpoint> sound;
  std::string damage;
};

Verdict examine(World& world, const fs::path& folder) {
  std::shared_ptr<Checkpoint> checkpoint;
  std::string damage;
  world.agree([&] {
    try {
      checkpoint = std::make_shared<Checkpoint>(folder);
      checkpoint->verify(world.rank(), world.size());
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  for (const std::string& found : world.gather(damage)) {
    if (!found.empty()) return {folder, nullptr, found};
  }
  checkpoint->trust();
  return {folder, checkpoint};
}

void refuse_to_start_afresh(const fs::path& run_dir, const std::vector<Verdict>& damaged) {
  if (damaged.empty() && !has_set_aside(run_dir)) return;
  std::string list;
  for (const Verdict& verdict : damaged) list += fmt::format("\n  {}", verdict.damage);
  refuse(
      "every checkpoint of the run in {} is damaged. Restore one from a copy, or choose a new "
      "run.dir to start again.{}",
      run_dir.string(), list);
}

}  // namespace

std::shared_ptr<Checkpoint> find_resume_point(World& world, const RunLock& run,
                                              const std::function<void(const std::string&)>& warn) {
  std::vector<PublishedCheckpoint> published;
  world.agree([&] {
    if (world.rank() != 0) return;
    clear_leftovers(run.run_dir());
    published = list_checkpoints(run.run_dir());
  });

  std::shared_ptr<Checkpoint> sound;
  std::vector<Verdict> damaged;
  for (size_t age = 0; !sound; ++age) {
    const std::string folder =
        world.broadcast(age < published.size() ? published[age].folder.string() : "");
    if (folder.empty()) break;
    Verdict verdict = examine(world, folder);
    sound = verdict.sound;
    if (!sound) damaged.push_back(std::move(verdict));
  }

  world.agree([&] {
    if (world.rank() != 0) return;
    if (!sound) return refuse_to_start_afresh(run.run_dir(), damaged);
    const fs::path proper = checkpoint_folder(run.run_dir(), sound->state().step);
    if (sound->folder() != proper) {
      refuse("{} holds step {}. Rename it to {}.", sound->folder().string(), sound->state().step,
             proper.filename().string());
    }
    for (const Verdict& verdict : damaged) {
      warn(fmt::format("checkpoint {} is damaged: {}. It is now {}, and the run resumes from {}.",
                       verdict.folder.filename().string(), verdict.damage,
                       set_aside(verdict.folder).filename().string(), proper.filename().string()));
    }
  });
  return sound;
}

ChosenModel choose_model(World& world, const fs::path& path) {
  ChosenModel chosen{path};
  world.agree([&] {
    if (world.rank() != 0 || path.empty()) return;
    chosen.path = locate_checkpoint(path).value_or(path);
    try {
      if (chosen.path != path) chosen.held = open_checkpoint(path);
      if (chosen.held) chosen.path = chosen.held->folder();
    } catch (const DamagedCheckpoint&) {  // The caller reports it on opening the checkpoint.
    }
  });
  chosen.path = world.broadcast(chosen.path);
  return chosen;
}

std::shared_ptr<Checkpoint> open_verified(World& world, const fs::path& path) {
  const ChosenModel chosen = choose_model(world, path);
  world.agree([&] {
    if (world.rank() != 0 || locate_checkpoint(chosen.path)) return;
    refuse("{} is neither a checkpoint folder nor a run folder", path.string());
  });
  const Verdict verdict = examine(world, chosen.path);
  if (!verdict.sound) {
    throw AgreedError(ExitCode::bad_input, "the checkpoint is damaged: " + verdict.damage);
  }
  return verdict.sound;
}

}  // namespace weft
