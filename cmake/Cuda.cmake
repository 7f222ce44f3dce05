# The CUDA kernels are built if torch was built for CUDA and nvcc is found.
set(FLYWEIGHT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")

set(FLYWEIGHT_HAS_CUDA OFF)
if(FLYWEIGHT_CUDA STREQUAL AUTO)
  if(EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER)
    set(FLYWEIGHT_HAS_CUDA ON)
  endif()
elseif(FLYWEIGHT_CUDA)
  set(FLYWEIGHT_HAS_CUDA ON)
endif()

if(FLYWEIGHT_HAS_CUDA)
  # Cards from capability 10.0 on compile the last one's PTX when they first load it.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90 CACHE STRING "")
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25.1, Debian 12's, lacks these
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  message(STATUS "Building CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "Building without CUDA kernels")
endif()
