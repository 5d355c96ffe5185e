weft_library(checkpoint
  SOURCES changes.cpp encode_index.cpp file.cpp folders.cpp hdf5_handle.cpp host_copy.cpp layout.cpp
          open_model.cpp read_index.cpp reader.cpp resume.cpp run_lock.cpp seal.cpp shard_files.cpp
          tiling.cpp value_writer.cpp write_model.cpp writer.cpp
  PUBLIC weft_kernels weft_parallel weft_hub
  PRIVATE HDF5::HDF5 MPI::MPI_CXX Threads::Threads ZLIB::ZLIB)
