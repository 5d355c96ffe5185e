weft_library(parallel EXCEPT mpi_network nccl_network
  PUBLIC weft_kernels
  PRIVATE weft_io weft::hwloc MPI::MPI_CXX Threads::Threads)

# nccl_network.cpp and mpi_network.cpp both define make_network, and one of them is linked.
if(WEFT_CUDA OR WEFT_CHECK_BINDINGS)
  add_library(weft_nccl_bindings OBJECT nccl_network.cpp)
  target_link_libraries(weft_nccl_bindings PRIVATE weft_options fmt::fmt weft::NCCL CUDA::cudart)
endif()

if(WEFT_CUDA)
  target_sources(weft_parallel PRIVATE $<TARGET_OBJECTS:weft_nccl_bindings>)
  target_link_libraries(weft_parallel PRIVATE weft::NCCL CUDA::cudart)
else()
  target_sources(weft_parallel PRIVATE mpi_network.cpp)
  set_source_files_properties(mpi_network.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)
endif()
