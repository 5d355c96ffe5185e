weft_tests(kernels OWN_MAIN
  SOURCES main.cpp support.cpp attention_test.cpp elementwise_test.cpp gemm_test.cpp layer_test.cpp
          runtime_test.cpp training_test.cpp grouped_gemm_test.cpp routing_test.cpp fp8_test.cpp
          activation_pass_test.cpp fused_cross_entropy_test.cpp
  LIBRARIES weft_kernels)

if(WEFT_CUDA)
  # Runs the tests again in non-deterministic mode, which allows atomics and autotuned kernels.
  add_test(NAME kernels_nondeterministic COMMAND kernels_tests --atomics "*")
else()
  target_sources(kernels_tests PRIVATE sgemm_test.cpp)
  target_link_libraries(kernels_tests PRIVATE OpenMP::OpenMP_CXX)
endif()
