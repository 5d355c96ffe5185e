// CMake compiles this file once for each combination of Product and Format.
#include "kernels/cuda/grouped/kernel.cuh"

namespace weft::grouped {

template const char* launch<Product::WEFT_PRODUCT, Format::WEFT_FORMAT>(const Problem&);

}  // namespace weft::grouped
