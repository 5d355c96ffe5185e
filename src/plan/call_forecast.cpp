#include "plan/call_forecast.h"

#include "kernels/sharing.h"
#include "plan/rates.h"

namespace weft {

void forecast_calls(const Machine& machine, int rank, Device& device, Network& network) {
  if (!device.options().gpu || !machine.gpu) return;
  kernels::start_sharing(device,
                         {.flops = gemm_efficiency * machine.compute_share * machine.flops,
                          .memory_bandwidth = memory_efficiency * machine.memory_bandwidth});
  kernels::Sharing& sharing = kernels::sharing_of(device);
  network.observe_calls(
      [&sharing, machine, rank](Stream& stream, const Group& group, const Call& call) {
        const CallCost cost = cost_of_call(machine, rank, Ring(machine, group), call);
        sharing.expect_call(stream, channels_of(machine, rank, group, call), cost.seconds);
      });
}

}  // namespace weft
