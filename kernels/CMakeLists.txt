# runtime/ is shared; host/ and cuda/ define the same few functions, and one of them is linked.
weft_library(kernels EXCEPT cuda/ host/ portable/
  PRIVATE weft::Kokkos OpenMP::OpenMP_CXX Threads::Threads)

# GCC otherwise copies a pack 16 bytes at a time under AVX2, which stalls each wider load of it.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mmove-max=512 WEFT_HAS_MOVE_MAX)
set(wide_copies "$<$<BOOL:${WEFT_HAS_MOVE_MAX}>:-mmove-max=512;-mstore-max=512>")

# Files are converted on the host in either build. Conversions to fp16 vectorise only with this flag.
target_sources(weft_kernels PRIVATE host/convert.cpp)
set_source_files_properties(host/convert.cpp
  PROPERTIES COMPILE_OPTIONS "-fno-trapping-math;${wide_copies}")

# fmt 9 takes constexpr away under nvcc, and then does not compile as C++20.
add_compile_definitions("$<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>")

add_subdirectory(portable)
target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:weft_portable>)

if(WEFT_CUDA OR WEFT_CHECK_BINDINGS)
  add_library(weft_cuda_bindings OBJECT
    cuda/attender.cpp cuda/backend.cpp cuda/driver.cpp cuda/fused_attention.cpp
    cuda/lt_plan.cpp cuda/multiplier.cpp)
  set(cuda_libraries CUDA::cudart CUDA::cublasLt CUDA::nvrtc weft::CUDNN)
  target_link_libraries(weft_cuda_bindings
    PRIVATE weft_options fmt::fmt weft::CUDNN_FRONTEND ${cuda_libraries})
  # Optimising cuDNN's front end takes minutes, and it only describes work.
  set_source_files_properties(cuda/fused_attention.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()

set_source_files_properties(runtime/grouped_kernels.cpp runtime/own_gemm.cpp
  PROPERTIES COMPILE_DEFINITIONS
  "WEFT_HAS_CUTLASS=$<TARGET_EXISTS:weft::CUTLASS>;WEFT_HAS_CUDA=$<BOOL:${WEFT_CUDA}>")
if(TARGET weft::CUTLASS)
  add_subdirectory(cuda/grouped)
endif()

if(WEFT_CUDA)
  add_library(weft_cuda_kernels OBJECT cuda/architecture.cu cuda/segment_copies.cu)
  target_link_libraries(weft_cuda_kernels PRIVATE weft_options)
  target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:weft_cuda_bindings>)
  target_link_libraries(weft_kernels PRIVATE ${cuda_libraries} ${CMAKE_DL_LIBS})
  target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:weft_cuda_kernels>)
  add_subdirectory(cuda/hopper)
  add_subdirectory(cuda/mma)
else()
  target_sources(weft_kernels PRIVATE
    host/attender.cpp host/backend.cpp host/multiplier.cpp host/sgemm.cpp host/sgemm_avx2.cpp
    host/sgemm_avx512.cpp host/worker.cpp)
  set_source_files_properties(host/sgemm_avx2.cpp host/sgemm_avx512.cpp
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(weft_kernels PRIVATE weft::CBLAS)
endif()
