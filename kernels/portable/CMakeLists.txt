# One source for both back ends: nvcc compiles it for a GPU, the C++ compiler for a CPU.
set(sources
  adapter.cpp preference.cpp
  activation.cpp attention_softmax.cpp cached_attention.cpp classification.cpp cross_entropy.cpp
  elementwise.cpp embedding.cpp expert_bias.cpp expert_rows.cpp expert_sort.cpp fp8_cast.cpp
  context_parallel.cpp gate_gradients.cpp
  norm_backward.cpp norm_forward.cpp random.cpp rotary.cpp router.cpp row_weights.cpp runtime.cpp
  normalise_matrices.cpp stand_in.cpp sums.cpp update.cpp)
list(APPEND sources
  causal_conv.cpp delta_backward.cpp delta_forward.cpp exponentials.cpp
  gates.cpp head_parts.cpp mixed_gemm.cpp pointwise.cpp runs.cpp sharded_norm.cpp
  sigmoid_router.cpp)
if(WEFT_CUDA)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
endif()

add_library(weft_portable OBJECT ${sources} ../host/update.cpp)
target_link_libraries(weft_portable
  PRIVATE weft_options fmt::fmt weft::Kokkos weft::Random123 OpenMP::OpenMP_CXX)
# Loops with a comparison or a square root vectorise only so. No flag changes a result.
target_compile_options(weft_portable PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math;-fno-math-errno;${wide_copies}>")
# A Kokkos with OpenMP demands it of every compiler, and CMake's target passes no flag to nvcc.
target_compile_options(weft_portable PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${OpenMP_CXX_FLAGS}>")
