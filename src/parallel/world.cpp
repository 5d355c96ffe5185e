#include "parallel/world.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <optional>

#include "base/clock.h"
#include "parallel/launch_checks.h"
#include "parallel/requests.h"
#include "parallel/watchdog.h"

namespace weft {

struct World::State {
  /// Each purpose has its own communicator, so that a rank that leaves one with an error cannot
  /// have its next call matched with a different operation.
  MPI_Comm control = MPI_COMM_NULL;
  MPI_Comm agreement = MPI_COMM_NULL;
  MPI_Comm libraries = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
  int node_rank = 0;
  int node_size = 1;
  std::vector<int> nodes;
  std::vector<std::string> hosts;
  Activity activity;
  std::optional<Watchdog> watchdog;

  Requests begin(std::string operation) { return {activity, control, std::move(operation)}; }
};

namespace {

/// The seconds that a rank with an error in agree() waits for the others before it aborts.
constexpr double longest_wait_with_error = 30;

void start_mpi() {
  prepare_mpi_if_alone();
  // HDF5 uses no shared file pointers. These two components would create files for every rank
  // beside each shard of a checkpoint. The third, `sm`, declines a job of several nodes, which is
  // harmless, but MPI_File_open fails if no component is loaded at all.
  setenv("OMPI_MCA_sharedfp", "^lockedfile,individual", /*overwrite=*/1);
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  if (provided < MPI_THREAD_MULTIPLE) {
    refuse("this MPI lacks MPI_THREAD_MULTIPLE. Build weft with one that has it.");
  }
}

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

template <class T>
void reduce(World::State& state, std::span<T> values, MPI_Datatype type, MPI_Op operation) {
  if (state.size == 1) return;
  const int count = narrow(std::ssize(values));
  Requests requests = state.begin("a reduction over all ranks");
  if (type != MPI_DOUBLE) {
    return requests.run(MPI_Iallreduce, MPI_IN_PLACE, values.data(), count, type, operation);
  }
  // An all-reduce may round differently on each rank, so one rank's result is broadcast.
  requests.run(MPI_Ireduce, state.rank == 0 ? MPI_IN_PLACE : values.data(),
               state.rank == 0 ? values.data() : nullptr, count, type, operation, 0);
  requests.run(MPI_Ibcast, values.data(), count, type, 0);
}

std::string broadcast_on(Requests& requests, std::string text, int root) {
  int64_t bytes = std::ssize(text);
  requests.run(MPI_Ibcast, &bytes, 1, MPI_INT64_T, root);
  text.resize(bytes);
  requests.run(MPI_Ibcast, text.data(), narrow(bytes), MPI_CHAR, root);
  return text;
}

std::optional<Error> error_of(Activity& activity, const std::function<void()>& work) {
  const Activity::Work working(activity);
  try {
    work();
    return std::nullopt;
  } catch (const AgreedError&) {
    throw;
  } catch (const std::exception&) {
    return current_error();
  }
}

}  // namespace

World::World() : state_(std::make_unique<State>()) {
  const std::jthread launch_timer = watch_launch();
  start_mpi();
  State& state = *state_;
  MPI_Comm_rank(MPI_COMM_WORLD, &state.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &state.size);
  refuse_copies_of_one_rank(state.size);
  for (MPI_Comm* copy : {&state.control, &state.agreement, &state.libraries}) {
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, copy), "MPI_Comm_dup");
  }
  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(state.control, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node),
            "MPI_Comm_split_type");
  MPI_Comm_rank(node, &state.node_rank);
  MPI_Comm_size(node, &state.node_size);
  int first_on_node = state.rank;
  check_mpi(MPI_Bcast(&first_on_node, 1, MPI_INT, 0, node), "MPI_Bcast");
  MPI_Comm_free(&node);
  state.nodes.resize(state.size);
  check_mpi(
      MPI_Allgather(&first_on_node, 1, MPI_INT, state.nodes.data(), 1, MPI_INT, state.control),
      "MPI_Allgather");
  state.hosts = gather(host_name());
  state.watchdog.emplace(state.activity, state.control, state.hosts);
}

World::~World() {
  // The other ranks may never reach the barrier. Exiting without MPI_Finalize ends the whole job.
  if (size() > 1 && (std::uncaught_exceptions() > 0 || activity().abandoned())) return;
  try {
    barrier();
    state_->watchdog->finish();
    MPI_Finalize();
  } catch (const Error& error) {
    abort(error);
  }
}

int World::rank() const { return state_->rank; }
int World::size() const { return state_->size; }
int World::node_rank() const { return state_->node_rank; }
int World::node_size() const { return state_->node_size; }
int World::node_of(int rank) const { return state_->nodes.at(rank); }
const std::string& World::host_of(int rank) const { return state_->hosts.at(rank); }
Activity& World::activity() { return state_->activity; }
MPI_Comm mpi_communicator(World& world) { return world.state().libraries; }

void World::set_timeout(std::chrono::duration<double> timeout) {
  state_->watchdog->set_timeout(timeout.count());
}

void World::abort(const Error& error) { state_->watchdog->end_job(error); }

void World::barrier() { state_->begin("a barrier").run(MPI_Ibarrier); }

std::string World::broadcast(std::string text, int root) {
  Requests requests = state_->begin("a broadcast");
  return broadcast_on(requests, std::move(text), root);
}

std::vector<std::string> World::gather(std::string_view text) {
  Requests requests = state_->begin("a gather");
  const int own = narrow(std::ssize(text));
  std::vector<int> sizes(size());
  requests.run(MPI_Iallgather, &own, 1, MPI_INT, sizes.data(), 1, MPI_INT);
  std::vector<int> starts(size() + 1);
  for (int i = 0; i < size(); ++i) starts[i + 1] = narrow(int64_t{starts[i]} + sizes[i]);
  std::string all(starts.back(), '\0');
  requests.run(MPI_Iallgatherv, text.data(), own, MPI_CHAR, all.data(), sizes.data(), starts.data(),
               MPI_CHAR);
  std::vector<std::string> texts(size());
  for (int i = 0; i < size(); ++i) texts[i] = all.substr(starts[i], sizes[i]);
  return texts;
}

void World::sum(std::span<int64_t> values) { reduce(*state_, values, MPI_INT64_T, MPI_SUM); }
void World::sum(std::span<double> values) { reduce(*state_, values, MPI_DOUBLE, MPI_SUM); }
void World::max(std::span<int64_t> values) { reduce(*state_, values, MPI_INT64_T, MPI_MAX); }
void World::max(std::span<double> values) { reduce(*state_, values, MPI_DOUBLE, MPI_MAX); }
void World::min(std::span<int64_t> values) { reduce(*state_, values, MPI_INT64_T, MPI_MIN); }

bool World::any(bool flag) {
  int64_t value = flag ? 1 : 0;
  max(std::span(&value, 1));
  return value != 0;
}

void World::send(int to, std::span<const std::byte> bytes) {
  expect(to != rank(), "a send to another rank");
  Requests requests = state_->begin(fmt::format("a send to rank {}", to));
  requests.send(to, bytes);
  requests.wait();
}

void World::receive(int from, std::span<std::byte> bytes) {
  Requests requests = state_->begin(fmt::format("a receive from rank {}", from));
  requests.receive(from, bytes);
  requests.wait();
}

void World::agree(const std::function<void()>& work) {
  const std::optional<Error> error = error_of(activity(), work);

  // One minimum finds the lowest failing rank with its exit code, the other whether all ranks
  // failed.
  constexpr int64_t codes = 256;
  int64_t least[] = {error ? rank() * codes + static_cast<int>(error->code()) : size() * codes,
                     error ? 1 : 0};
  Requests requests(activity(), state_->agreement, "the check that all ranks succeeded");
  requests.start(MPI_Iallreduce, MPI_IN_PLACE, least, 2, MPI_INT64_T, MPI_MIN);
  const double patience = std::min(longest_wait_with_error, state_->watchdog->timeout() / 2);
  const auto start = std::chrono::steady_clock::now();
  requests.watch().until([&] {
    if (requests.test()) return true;
    if (error && seconds_since(start) > patience) abort(*error);
    return false;
  });

  const int first = static_cast<int>(least[0] / codes);
  if (first == size()) return;
  std::string message = broadcast_on(requests, error ? error->what() : "", first);
  if (least[1] == 0) message = fmt::format("{}: {}", name_rank(first, state_->hosts), message);
  throw AgreedError(static_cast<ExitCode>(least[0] % codes), message);
}

}  // namespace weft
