# Each library is taken as installed, or else fetched at a pinned release.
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
    URL https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
    FIND_PACKAGE_ARGS 1.0.3 GLOBAL)
  FetchContent_Declare(nlohmann_json SYSTEM
    URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    FIND_PACKAGE_ARGS 3.11 GLOBAL)
  FetchContent_Declare(CLI11 SYSTEM
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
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
    https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.44/pcre2-10.44.tar.gz)
  find_or_fetch(utf8proc utf8proc.h utf8proc utf8proc
    https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.10.0.tar.gz)

  find_package(PNG QUIET GLOBAL)
  if(NOT PNG_FOUND)
    set(PNG_SHARED OFF)
    set(PNG_TESTS OFF)
    set(PNG_TOOLS OFF)
    set(SKIP_INSTALL_ALL ON)
    FetchContent_Declare(png SYSTEM URL https://github.com/pnggroup/libpng/archive/refs/tags/v1.6.50.tar.gz)
    FetchContent_MakeAvailable(png)
    add_library(PNG::PNG ALIAS png_static)
  endif()

  if(FLYWEIGHT_TESTS)
    FetchContent_Declare(GTest SYSTEM
      URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
      FIND_PACKAGE_ARGS GLOBAL)
    FetchContent_MakeAvailable(GTest)
  endif()
endblock()
