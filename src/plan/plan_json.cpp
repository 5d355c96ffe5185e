#include <cmath>
#include <nlohmann/json.hpp>

#include "plan/advice.h"
#include "plan/plan_output.h"

namespace weft {
namespace {

using Json = nlohmann::ordered_json;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const Layout& layout) {
  return {{"data", layout.data},
          {"tensor", layout.tensor},
          {"context", layout.context},
          {"pipeline", layout.pipeline},
          {"virtual_stages", layout.virtual_stages},
          {"expert", layout.expert},
          {"expert_tensor", layout.expert_tensor}};
}

Json json_of(const Machine& machine) {
  return {{"device", machine.device},
          {"network", machine.network},
          {"ranks_per_node", machine.ranks_per_node},
          {"gpu_memory", or_null(machine.device_bytes)},
          {"host_memory", or_null(machine.host_bytes)},
          {"tflops", machine.flops / 1e12},
          {"memory_bandwidth", machine.memory_bandwidth},
          {"node_bandwidth", machine.node_bandwidth},
          {"network_bandwidth", machine.network_bandwidth},
          {"pcie_bandwidth", machine.pcie_bandwidth},
          {"host_bandwidth", machine.host_bandwidth}};
}

Json json_of(const StateBytes& state) {
  return {
      {"weights", state.weights}, {"gradients", state.gradients}, {"optimizer", state.optimizer}};
}

Json json_of(const LinkBytes& bytes) {
  return {{"node", std::llround(bytes.node)}, {"network", std::llround(bytes.network)}};
}

Json json_of(const StepTraffic& traffic) {
  Json json = json_of(traffic.total());
  json["to_host"] = traffic.to_host;
  json["from_host"] = traffic.from_host;
  for (const Purpose purpose : all_purposes) {
    if (purpose == Purpose::offload) continue;
    json[std::string(name_of(purpose))] = json_of(traffic.by_purpose[purpose]);
  }
  return json;
}

Json json_of(const MemoryPlan& memory) {
  Json json{{"device_bytes", memory.device_bytes},
            {"host_bytes", memory.host_bytes},
            {"device", json_of(memory.store.device)},
            {"host", json_of(memory.store.host)}};
  json["device"]["activations"] = memory.working_bytes();
  json["host"]["checkpoint_buffer"] = memory.checkpoint_buffer_bytes;
  if (memory.worst_routing_bytes == 0) return json;
  json["even_routing_bytes"] = memory.even_routing_bytes;
  json["worst_routing_bytes"] = memory.worst_routing_bytes;
  json["routing_room"] = or_null(memory.routing_room());
  return json;
}

Json json_of(const Speed& speed) {
  return {{"step_s", speed.step_seconds},
          {"tokens_per_s", speed.tokens_per_s},
          {"tflops", speed.tflops},
          {"mfu", speed.mfu},
          {"bubble", speed.bubble}};
}

Json estimates_of(const JobPlan& plan) {
  Json json = json_of(plan.speed);
  json["matrices_s"] = plan.kernels[static_cast<int>(KernelKind::matrices)];
  json["attention_s"] = plan.kernels[static_cast<int>(KernelKind::attention)];
  json["other_kernels_s"] = plan.kernels[static_cast<int>(KernelKind::other)];
  json["waiting_s"] = plan.waiting_seconds();
  for (const Purpose purpose : all_purposes) {
    if (purpose == Purpose::pipeline) continue;
    json["exposed_s"][std::string(name_of(purpose))] = plan.exposed[purpose];
  }
  if (plan.job.loops_over_experts()) json["loops_over_experts"] = true;
  if (const auto& rows = plan.rows_speed) {
    json["rows"] = {{"step_s", rows->step_seconds}, {"tokens_per_s", rows->tokens_per_s}};
  }
  if (const auto seconds = plan.run_seconds()) json["run_s"] = *seconds;
  return json;
}

Json json_of(const JobPlan& plan) {
  const Job& job = plan.job;
  const DeviceLimit limit = job.limit();
  Json json{
      {"parameters", plan.parameters},
      {"checkpoint_bytes", plan.checkpoint_bytes},
      {"device_bytes", plan.device_bytes},
      {"host_bytes", plan.host_bytes},
      {"node_host_bytes", plan.node_bytes},
      {"device_limit_bytes", limit.is_set || job.machine.device_bytes ? Json(limit.bytes) : Json()},
      {"nccl_bytes", job.nccl_bytes()},
      {"fits", plan.fits()},
      {"ranks", job.options.layout.ranks()},
      {"layout", json_of(job.options.layout)},
      {"zero", job.options.memory.zero},
      {"micro_batch", job.options.micro_batch},
      {"micro_batches", job.options.micro_batches},
      {"overrides", overrides_of(choice_of(job.options), job.options.config)},
      {"machine", json_of(job.machine)},
      {"estimated", estimates_of(plan)},
      {"advice", advice_on(plan)}};
  for (size_t stage = 0; stage < plan.memory.size(); ++stage) {
    json["stages"].push_back(json_of(plan.memory[stage]));
    json["stages"].back()["sent_bytes"] = json_of(plan.traffic[stage]);
  }
  if (plan.matched_calls) json["matched_calls"] = *plan.matched_calls;
  return json;
}

/// The name of a machine file need not be UTF-8.
std::string one_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace

std::string plan_json(const JobPlan& plan) { return one_line(json_of(plan)); }

std::string search_json(const SearchResult& search) {
  Json ranking;
  for (const RankedChoice& entry : search.ranking) {
    ranking.push_back({{"overrides", overrides_of(entry.choice, search.best.job.options.config)},
                       {"device_bytes", entry.device_bytes},
                       {"estimated", json_of(entry.speed)}});
  }
  Json json = json_of(search.best);
  json["search"] = {{"overrides", ranking[0]["overrides"]},
                    {"ranking", ranking},
                    {"screened", search.considered},
                    {"dry_runs", search.dry_runs},
                    {"gave_up", search.gave_up}};
  return one_line(json);
}

}  // namespace weft
