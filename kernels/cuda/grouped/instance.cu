// CMake compiles this file once for each Product.
#include "kernels/cuda/grouped/kernel.cuh"

namespace weft::grouped {

template const char* launch<Product::WEFT_PRODUCT>(const Problem&);

}  // namespace weft::grouped
