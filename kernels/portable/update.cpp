#include "kernels/update.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/update_rule.h"

namespace weft::kernels {

using namespace portable;

void update(Stream& stream, const Update& update, const UpdateTensors& tensors) {
  if (tensors.master.size() == 0) return;
  const Launch launch(stream, "update", checked_cost(update, tensors));
  if (launch.dry()) return;
  const bool packs_fit =
      aligned<wide<float>>({tensors.master.flat(), tensors.gradient.flat(), tensors.rounded.flat(),
                            tensors.first_moment.flat(), tensors.second_moment.flat()});
  with_float_type(tensors.rounded.dtype, [&]<class T>(T) {
    for_each_pack<wide<float>>(stream, "update", {1, tensors.master.size()}, packs_fit,
                               UpdateKernel<T>(update, tensors));
  });
}

}  // namespace weft::kernels
