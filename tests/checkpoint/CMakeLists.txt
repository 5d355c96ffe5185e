weft_tests(checkpoint OWN_MAIN RANKS 3
  SOURCES fixtures.cpp resuming_test.cpp saving_test.cpp
  LIBRARIES weft_checkpoint HDF5::HDF5 MPI::MPI_CXX)
weft_tests(retention SOURCES retention_test.cpp LIBRARIES weft_checkpoint)

add_executable(checkpoint_save ${PROJECT_SOURCE_DIR}/benchmarks/checkpoint_save.cpp)
target_link_libraries(checkpoint_save PRIVATE weft_checkpoint)
