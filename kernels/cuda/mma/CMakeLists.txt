add_library(weft_mma OBJECT grouped.cu)
target_link_libraries(weft_mma PRIVATE weft_options)

add_library(weft_mma_hopper OBJECT hopper_gradient.cu)
target_link_libraries(weft_mma_hopper PRIVATE weft_options)
set_target_properties(weft_mma_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(weft_mma_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:weft_mma> $<TARGET_OBJECTS:weft_mma_hopper>)
