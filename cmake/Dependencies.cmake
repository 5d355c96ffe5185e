# Finds every library and downloads none. Those without a CMake package become weft::NAME.

# weft_find(NAME [OPTIONAL] HEADER file [FOLDERS name...] [LIBRARY name...] [HINTS prefix...]).
# NAME_ROOT says where. FOLDERS are those below include/ in which some systems keep the header.
function(weft_find name)
  cmake_parse_arguments(arg "OPTIONAL" "HEADER" "FOLDERS;LIBRARY;HINTS" ${ARGN})
  set(hints ${${name}_ROOT} $ENV{${name}_ROOT} ${arg_HINTS})
  list(TRANSFORM arg_FOLDERS PREPEND include/ OUTPUT_VARIABLE below_prefix)
  find_path(${name}_INCLUDE_DIR ${arg_HEADER} HINTS ${hints}
            PATH_SUFFIXES include ${below_prefix} ${arg_FOLDERS})
  if(NOT ${name}_INCLUDE_DIR AND arg_OPTIONAL)
    return()
  elseif(NOT ${name}_INCLUDE_DIR)
    message(FATAL_ERROR "${arg_HEADER} was not found. Install ${name}, or set ${name}_ROOT.")
  endif()
  add_library(weft::${name} INTERFACE IMPORTED)
  target_include_directories(weft::${name} INTERFACE ${${name}_INCLUDE_DIR})
  if(arg_LIBRARY)
    find_library(${name}_LIBRARY NAMES ${arg_LIBRARY} HINTS ${hints} PATH_SUFFIXES lib lib64
                 REQUIRED)
    target_link_libraries(weft::${name} INTERFACE ${${name}_LIBRARY})
  endif()
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt 9 REQUIRED)
if(fmt_VERSION VERSION_GREATER_EQUAL 12.2)
  # Its core.h, which base/error.h includes, otherwise lacks fmt::format.
  target_compile_definitions(weft_options INTERFACE FMT_DEPRECATED_HEAVY_CORE)
endif()
find_package(nlohmann_json REQUIRED)
find_package(simdjson REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS program_options)
find_package(ZLIB REQUIRED)

set(HDF5_PREFER_PARALLEL ON)
find_package(HDF5 REQUIRED COMPONENTS C)
if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "This HDF5 is serial. Install one built with MPI, or set HDF5_ROOT.")
endif()

if(NOT WEFT_CUDA)
  weft_find(CBLAS HEADER cblas.h FOLDERS openblas blis LIBRARY openblas cblas blis mkl_rt)
endif()
weft_find(hwloc HEADER hwloc.h LIBRARY hwloc)
weft_find(PCRE2 HEADER pcre2.h LIBRARY pcre2-8)
weft_find(Random123 HEADER Random123/philox.h)
weft_find(RapidJSON HEADER rapidjson/reader.h)
weft_find(libzip HEADER zip.h LIBRARY zip)
weft_find(utf8proc HEADER utf8proc.h LIBRARY utf8proc)
weft_find(xxHash HEADER xxhash.h LIBRARY xxhash)
weft_find(zstd HEADER zstd.h LIBRARY zstd)

# Kokkos's own CMake target sends whole targets through nvcc_wrapper, and Debian's names an include
# folder that does not exist. Only kernels/portable needs it, so its headers and library will do.
weft_find(Kokkos HEADER Kokkos_Core.hpp FOLDERS trilinos LIBRARY kokkoscore trilinos_kokkoscore)
target_link_libraries(weft::Kokkos INTERFACE ${CMAKE_DL_LIBS})
file(STRINGS ${Kokkos_INCLUDE_DIR}/KokkosCore_config.h kokkos_cuda
     REGEX "^#define KOKKOS_ENABLE_CUDA$")
if(WEFT_CUDA AND NOT kokkos_cuda)
  message(FATAL_ERROR "The Kokkos in ${Kokkos_INCLUDE_DIR} has no CUDA back end. "
                      "Set Kokkos_ROOT to one that has, in a fresh build folder.")
elseif(kokkos_cuda AND NOT WEFT_CUDA)
  message(FATAL_ERROR "The Kokkos in ${Kokkos_INCLUDE_DIR} is built for CUDA. "
                      "Set WEFT_CUDA=ON, or Kokkos_ROOT to a CPU build, in a fresh build folder.")
endif()

if(WEFT_CUDA OR WEFT_CHECK_BINDINGS)
  find_package(CUDAToolkit REQUIRED)
  get_filename_component(cuda_prefix ${CUDAToolkit_BIN_DIR} DIRECTORY)
  weft_find(NCCL HEADER nccl.h LIBRARY nccl HINTS ${cuda_prefix})
  weft_find(CUDNN HEADER cudnn.h LIBRARY cudnn HINTS ${cuda_prefix})
  weft_find(CUDNN_FRONTEND HEADER cudnn_frontend.h)
endif()
if(WEFT_CUDA)
  # Kokkos aborts on a GPU that is older than the one for which it was built.
  file(STRINGS ${Kokkos_INCLUDE_DIR}/KokkosCore_config.h kokkos_gpu
       REGEX "^#define KOKKOS_ARCH_(VOLTA|TURING|AMPERE|ADA|HOPPER|BLACKWELL)[0-9]+$")
  string(REGEX MATCH "[0-9]+$" kokkos_gpu "${kokkos_gpu}")
  string(REGEX MATCHALL "[0-9]+" gpus "${CMAKE_CUDA_ARCHITECTURES}")
  foreach(gpu IN LISTS gpus)
    if(gpu LESS kokkos_gpu)
      message(FATAL_ERROR "The Kokkos in ${Kokkos_INCLUDE_DIR} is built for sm_${kokkos_gpu}, and "
                          "cannot run on sm_${gpu}. Build Kokkos for the oldest GPU in "
                          "CMAKE_CUDA_ARCHITECTURES.")
    endif()
  endforeach()
  # kernels/cuda/driver.cpp stands in for libcuda. The real one becomes a dependency only if another
  # version of Kokkos or CUTLASS calls a function that is not there, or if Kokkos is shared.
  target_link_libraries(weft::Kokkos INTERFACE CUDA::cudart
    -Wl,--push-state,--as-needed,${CUDA_cuda_driver_LIBRARY},--pop-state)
  # CMake links libcuda beside NVRTC, which does not need it. That would put the toolkit's stubs on
  # the run path, and make libcuda a dependency unless the linker defaults to --as-needed.
  get_property(nvrtc_needs TARGET CUDA::nvrtc PROPERTY INTERFACE_LINK_LIBRARIES)
  list(REMOVE_ITEM nvrtc_needs CUDA::cuda_driver)
  set_property(TARGET CUDA::nvrtc PROPERTY INTERFACE_LINK_LIBRARIES ${nvrtc_needs})
  if(NOT Kokkos_LIBRARY MATCHES "\\.a$")
    message(WARNING "${Kokkos_LIBRARY} is a shared library, so weft will start only where the "
                    "NVIDIA driver is installed. To use weft on a login node too, build Kokkos "
                    "with BUILD_SHARED_LIBS=OFF.")
  endif()
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all)")
    weft_find(CUTLASS OPTIONAL HEADER cutlass/gemm/group_array_problem_shape.hpp)
    if(NOT TARGET weft::CUTLASS)
      message(NOTICE "CUTLASS was not found, so experts in fp8 will be slower on Hopper. Set CUTLASS_ROOT.")
    endif()
  endif()
endif()
