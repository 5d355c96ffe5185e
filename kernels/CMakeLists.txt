weft_library(kernels SOURCES runtime/arena.cpp)
