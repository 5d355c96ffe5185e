weft_library(checkpoint
  PUBLIC weft_hub weft_parallel
  PRIVATE HDF5::HDF5 MPI::MPI_CXX Threads::Threads ZLIB::ZLIB)
