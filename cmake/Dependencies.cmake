# Each library is taken as installed, or else fetched at the commit of a release.
include(FetchContent)

block()
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(HWY_ENABLE_CONTRIB OFF)
  set(HWY_ENABLE_EXAMPLES OFF)
  set(HWY_ENABLE_INSTALL OFF)
  set(HWY_ENABLE_TESTS OFF)
  set(INSTALL_GTEST OFF)
  set(PCRE2_BUILD_PCRE2GREP OFF)
  set(PCRE2_BUILD_TESTS OFF)

  FetchContent_Declare(hwy SYSTEM
    URL https://github.com/google/highway/archive/457c891775a7397bdb0376bb1031e6e027af1c48.tar.gz  # 1.2.0
    FIND_PACKAGE_ARGS 1.0.3 GLOBAL)
  FetchContent_Declare(nlohmann_json SYSTEM
    URL https://github.com/nlohmann/json/archive/9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03.tar.gz  # 3.11.3
    FIND_PACKAGE_ARGS 3.11 GLOBAL)
  FetchContent_Declare(CLI11 SYSTEM
    URL https://github.com/CLIUtils/CLI11/archive/6c7b07a878ad834957b98d0f9ce1dbe0cb204fc9.tar.gz  # 2.4.2
    FIND_PACKAGE_ARGS 2.1 GLOBAL)
  FetchContent_MakeAvailable(hwy nlohmann_json CLI11)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()

  # Distributions ship these two without their CMake packages.
  function(find_or_fetch name header library fetched_target url)
    find_path(${name}_INCLUDE_DIR ${header})
    find_library(${name}_LIBRARY ${library})
    if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
      add_library(flyweight::${name} UNKNOWN IMPORTED GLOBAL)
      set_target_properties(flyweight::${name} PROPERTIES
        IMPORTED_LOCATION "${${name}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
    else()
      FetchContent_Declare(${name} SYSTEM URL ${url})
      FetchContent_MakeAvailable(${name})
      add_library(flyweight::${name} ALIAS ${fetched_target})
    endif()
  endfunction()
  find_or_fetch(pcre2 pcre2.h pcre2-8 pcre2-8-static
    https://github.com/PCRE2Project/pcre2/archive/6ae58beca071f13ccfed31d03b3f479ab520639b.tar.gz)  # 10.44
  find_or_fetch(utf8proc utf8proc.h utf8proc utf8proc
    https://github.com/JuliaStrings/utf8proc/archive/a1b99daa2a3393884220264c927a48ba1251a9c6.tar.gz)  # 2.10.0

  find_package(PNG QUIET GLOBAL)
  if(NOT PNG_FOUND)
    set(PNG_SHARED OFF)
    set(PNG_TESTS OFF)
    set(PNG_TOOLS OFF)
    set(SKIP_INSTALL_ALL ON)
    FetchContent_Declare(png SYSTEM
      URL https://github.com/pnggroup/libpng/archive/2b978915d82377df13fcbb1fb56660195ded868a.tar.gz)  # 1.6.50
    FetchContent_MakeAvailable(png)
    add_library(PNG::PNG ALIAS png_static)
  endif()

  if(FLYWEIGHT_TESTS)
    FetchContent_Declare(GTest SYSTEM
      URL https://github.com/google/googletest/archive/b514bdc898e2951020cbdca1304b75f5950d1f59.tar.gz  # 1.15.2
      FIND_PACKAGE_ARGS GLOBAL)
    FetchContent_MakeAvailable(GTest)
  endif()
endblock()
