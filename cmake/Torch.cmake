# LibTorch, from the torch package of the Python in use.
if(FLYWEIGHT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.metadata as m, importlib.util as u; print(m.version('torch'), u.find_spec('torch').submodule_search_locations[0], sep=';', end='')"
  OUTPUT_VARIABLE torch_facts RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or set Python_EXECUTABLE.")
endif()
list(GET torch_facts 0 TORCH_VERSION)
list(GET torch_facts 1 torch_package)
# conda keeps the libraries and headers in its prefix, and only links in the package.
file(REAL_PATH "${torch_package}/lib/libc10${CMAKE_SHARED_LIBRARY_SUFFIX}" c10_library)
cmake_path(GET c10_library PARENT_PATH torch_libraries)
cmake_path(GET torch_libraries PARENT_PATH TORCH_ROOT)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Flyweight needs torch 2.11 or later, and found ${TORCH_VERSION}.")
endif()
message(STATUS "Building against torch ${TORCH_VERSION} in ${TORCH_ROOT}")

include("${CMAKE_CURRENT_LIST_DIR}/ImportTorch.cmake")
