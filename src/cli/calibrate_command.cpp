#include "cli/commands.h"
#include "io/atomic_file.h"
#include "io/output_path.h"
#include "plan/calibration.h"
#include "plan/machine_file.h"
#include "train/setup.h"

namespace weft {
namespace {

ExitCode run_calibrate(World& world, const Arguments& arguments) {
  std::filesystem::path output;
  std::optional<std::filesystem::path> folder;
  std::optional<NewFolders> created;
  world.agree([&] {
    output = arguments.path("output").value_or(std::filesystem::absolute("machine.json"));
    folder = arguments.path("dir");
    if (std::error_code ignored; folder && !std::filesystem::is_directory(*folder, ignored)) {
      refuse("--dir: {} is not a folder. Name one on the disk that will hold the checkpoints",
             folder->string());
    }
    if (world.rank() != 0) return;
    check_output_file(output, "--output", "a machine file", is_machine_file(output));
    created.emplace(output.parent_path(), "Give another --output");
  });
  const Calibration calibration = calibrate(world, folder);
  world.agree([&] {
    if (world.rank() != 0) return;
    print_result(escaped(calibration_text(calibration)));
    write_atomically(output, machine_file_text(calibration));
    say(world, "wrote " + output.string());
  });
  return ExitCode::done;
}

}  // namespace

Command calibrate_command() {
  return {
      .name = "calibrate",
      .summary = "Measure a cluster's GPUs, links and disk, for plans.",
      .details =
          "Runs under mpirun or srun, with one rank for each GPU, best on several nodes. It "
          "names a slow GPU or link, and says when NCCL has fallen back to sockets. Give the "
          "file to weft plan or weft rehearse with --machine, or to a run with "
          "parallel.machine.",
      .flags = {{"output", "FILE", "(default: machine.json)"},
                {"dir", "DIR", "Also time this folder's file system, with 1 GiB for each GPU."}},
      .run_on_ranks = run_calibrate};
}

}  // namespace weft
