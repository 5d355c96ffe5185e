add_library(weft_hopper OBJECT
  attention_backward.cu attention_forward.cu backward_64.cu backward_128.cu band.cu
  gemm_rows.cu gemm_weight_gradient.cu)
target_link_libraries(weft_hopper PRIVATE weft_options fmt::fmt)
set_target_properties(weft_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(weft_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:weft_hopper>)
