// Compiled once for each product and format.
#include "kernels/cuda/grouped/kernel.cuh"

namespace weft::grouped {

template <Product product, Format format>
const char* launch(const Problem& problem) {
  return launch_tiled<product, format, Tiling<128, 128, 2, 1, true>>(problem);
}

template const char* launch<Product::WEFT_PRODUCT, Format::WEFT_FORMAT>(const Problem&);

}  // namespace weft::grouped
