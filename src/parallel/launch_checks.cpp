#include "parallel/launch_checks.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "kernels/node.h"

namespace weft {
namespace {

/// The innermost launcher's variable comes first, because mpirun starts its daemons with srun.
constexpr const char* process_counts[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                          "SLURM_STEP_NUM_TASKS"};

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

/// Whether an MPI-aware launcher, such as mpirun or `srun --mpi=pmix`, started this process.
bool under_launcher() {
  return is_set("PMIX_RANK") || is_set("PMI_SIZE") || is_set("OMPI_COMM_WORLD_SIZE");
}

}  // namespace

void prepare_mpi_if_alone() {
  if (under_launcher()) return;
  // Otherwise Open MPI starts a daemon and probes every network. The user's own settings are kept.
  setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "self", 0);
  // Under a plain srun, such as an interactive shell's, Open MPI would look for peers and die.
  unsetenv("SLURM_STEP_ID");
}

void refuse_copies_of_one_rank(int world_size) {
  const auto* const variable = std::ranges::find_if(process_counts, is_set);
  if (world_size > 1 || variable == std::end(process_counts)) return;
  const long started = std::strtol(std::getenv(*variable), nullptr, 10);
  if (started <= 1) return;
  refuse(
      "the launcher started {} processes, but MPI sees each as a job of one rank. Give srun "
      "the --mpi type of your site (WEFT_MPI in the job scripts), as in `srun --mpi=pmix`, or use "
      "the mpirun of the MPI that weft was built with. To run separate jobs on "
      "purpose, unset {}.",
      started, *variable);
}

std::optional<std::string> binding_warning(World& world) {
  // The parent is the launcher or its daemon, which may use all of the job's cores on this node.
  const bool pinched =
      under_launcher() && cores_of(0) == 1 && cores_of(getppid()) >= 2 * world.node_size();
  int64_t count = pinched ? 1 : 0;
  world.sum(std::span(&count, 1));
  if (count == 0) return std::nullopt;
  return fmt::format(
      "{} of {} ranks {} bound to one core while others lie idle, so computing, communication and "
      "saving take turns on it. Give mpirun `--bind-to none`, or srun `--cpus-per-task`.",
      count, world.size(), count == 1 ? "is" : "are");
}

int accessible_gpus(const std::filesystem::path& folder) {
  int count = 0;
  for (int minor = 0; minor < 255; ++minor) {
    if (access((folder / fmt::format("nvidia{}", minor)).c_str(), R_OK | W_OK) == 0) ++count;
  }
  return count;
}

void check_gpu_assignment(World& world, const std::string& gpu, int accessible) {
  const std::vector<std::string> gpus = world.gather(gpu);
  world.agree([&] {
    std::map<std::string_view, int> users;
    for (int rank = 0; rank < world.size(); ++rank) {
      const auto [user, is_first] = users.emplace(gpus[rank], rank);
      if (is_first) continue;
      refuse(
          "ranks {} and {} on host {} would share a GPU: there are more ranks than GPUs. Start one "
          "rank for each GPU (--ntasks-per-node), or ask for more (--gpus-per-node), and check "
          "CUDA_VISIBLE_DEVICES.",
          user->second, rank, world.host_of(rank));
    }
    if (accessible == 0 || accessible >= world.node_size()) return;
    refuse(
        "a rank may open only {} of the {} GPUs that its node's ranks use, so NCCL cannot connect "
        "them. Slurm confines ranks in this way under --gpus-per-task or --gpu-bind. Ask for "
        "--gpus-per-node instead, or give srun --gpu-bind=none or --gres-flags=allow-task-sharing.",
        accessible, world.node_size());
  });
}

}  // namespace weft
