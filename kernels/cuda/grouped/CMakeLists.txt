# Each kernel is its own object library, so that the kernels compile in parallel.
foreach(product forward input_gradient weight_gradient)
  set(target weft_grouped_${product}_fp8)
  add_library(${target} OBJECT instance.cu)
  target_link_libraries(${target} PRIVATE weft_options weft::CUTLASS)
  # NDEBUG is set because an assertion in the main loop would serialise the WGMMA instructions.
  target_compile_definitions(${target} PRIVATE NDEBUG WEFT_PRODUCT=${product})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_sources(weft_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
