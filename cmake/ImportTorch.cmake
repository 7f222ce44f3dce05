# Imports the libraries of the torch package in TORCH_ROOT. find_package(Torch) would demand a CUDA
# toolkit for a CUDA build of torch.
foreach(library c10 torch torch_cpu torch_python)
  if(NOT TARGET torch::${library})
    add_library(torch::${library} SHARED IMPORTED)
    set_target_properties(torch::${library} PROPERTIES
      IMPORTED_LOCATION "${TORCH_ROOT}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${library}${CMAKE_SHARED_LIBRARY_SUFFIX}"
      INTERFACE_LINK_DIRECTORIES "${TORCH_ROOT}/lib"  # for the libstdc++ that a conda torch needs
      INTERFACE_INCLUDE_DIRECTORIES "${TORCH_ROOT}/include;${TORCH_ROOT}/include/torch/csrc/api/include")
  endif()
endforeach()
