# Finds what may come from Python's packages: Apache Arrow, whose C++ headers and libraries are in the
# pyarrow wheel, and the Python that runs Jinja2. scripts/common.sh installs both in this folder.
set(weft_venv $ENV{HOME}/.cache/weft/venv)
if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(weft_venv $ENV{XDG_CACHE_HOME}/weft/venv)
endif()

# A name without a folder is looked for on PATH when weft runs.
set(WEFT_PYTHON "" CACHE STRING "The Python that runs chat templates; it needs Jinja2")
set(WEFT_PYTHON_PATH "" CACHE STRING "Folders in which that Python finds Jinja2, as in PYTHONPATH")
if(WEFT_PYTHON)
  set(weft_python ${WEFT_PYTHON})
elseif(EXISTS ${weft_venv}/bin/python3)
  set(weft_python ${weft_venv}/bin/python3)
else()
  set(weft_python python3)
endif()

if(WEFT_ARROW)
  file(GLOB wheel ${weft_venv}/lib/python3*/site-packages/pyarrow)
  find_path(Arrow_INCLUDE_DIR parquet/arrow/reader.h HINTS ${Arrow_ROOT} $ENV{Arrow_ROOT} ${wheel}
            PATH_SUFFIXES include)
  if(NOT Arrow_INCLUDE_DIR)
    message(FATAL_ERROR "Apache Arrow was not found. Set Arrow_ROOT to its prefix or to the folder "
                        "of the pyarrow wheel, or set WEFT_ARROW=OFF to build without Parquet, "
                        "Arrow and CSV.")
  endif()
  # The wheel's libraries have only their versioned names, so they are not cached.
  set(version_header ${Arrow_INCLUDE_DIR}/arrow/util/config.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_header})
  file(STRINGS ${version_header} arrow_version REGEX "define ARROW_SO_VERSION")
  string(REGEX MATCH "[0-9]+" arrow_version "${arrow_version}")
  cmake_path(GET Arrow_INCLUDE_DIR PARENT_PATH arrow_prefix)
  add_library(weft::Arrow INTERFACE IMPORTED)
  target_include_directories(weft::Arrow INTERFACE ${Arrow_INCLUDE_DIR})
  foreach(name parquet arrow)
    find_library(${name}_library NAMES lib${name}.so.${arrow_version} HINTS ${arrow_prefix}
                 PATH_SUFFIXES lib lib64 NO_CACHE REQUIRED)
    target_link_libraries(weft::Arrow INTERFACE ${${name}_library})
  endforeach()
endif()
