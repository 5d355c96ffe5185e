cmake_minimum_required(VERSION 3.25)
project(weft VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "A trainer for dense and mixture-of-experts transformers on HPC clusters")

option(WEFT_CUDA "Train on NVIDIA GPUs; needs a Kokkos built for CUDA" OFF)
option(WEFT_CHECK_BINDINGS "In a CPU build, also compile the cuBLASLt, cuDNN and NCCL bindings" OFF)
option(WEFT_TESTS "Build the tests and benchmarks" ON)
option(WEFT_UNITY "Compile each library as one source, which makes a cold build much faster" ON)
option(WEFT_WERROR "Treat warnings as errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(Compiler)
include(Dependencies)

add_subdirectory(kernels)
add_subdirectory(src)
add_subdirectory(packaging)
if(WEFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks/kernels)
endif()
