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

  # Distributions ship PCRE2 without its CMake package.
  find_package(PkgConfig QUIET)
  pkg_check_modules(pcre2 QUIET IMPORTED_TARGET GLOBAL libpcre2-8)
  if(pcre2_FOUND)
    add_library(flyweight::pcre2 ALIAS PkgConfig::pcre2)
  else()
    FetchContent_Declare(pcre2 SYSTEM
      URL https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.44/pcre2-10.44.tar.gz)
    FetchContent_MakeAvailable(pcre2)
    add_library(flyweight::pcre2 ALIAS pcre2-8-static)
  endif()

  pkg_check_modules(utf8proc QUIET IMPORTED_TARGET GLOBAL libutf8proc)
  if(utf8proc_FOUND)
    add_library(flyweight::utf8proc ALIAS PkgConfig::utf8proc)
  else()
    FetchContent_Declare(utf8proc SYSTEM
      URL https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.10.0.tar.gz)
    FetchContent_MakeAvailable(utf8proc)
    add_library(flyweight::utf8proc ALIAS utf8proc)
  endif()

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
