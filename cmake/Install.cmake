# The component `library`: what find_package(flyweight) finds, and the executable.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/flyweight")
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
# A wheel must not name the folder that it was built in.
set(paths "$ORIGIN")
if(NOT SKBUILD_STATE STREQUAL wheel)
  list(APPEND paths "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "${TORCH_ROOT}/lib")
endif()
set_target_properties(flyweight flyweight_executable PROPERTIES INSTALL_RPATH "${paths}")

install(TARGETS flyweight EXPORT flyweight-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS flyweight_executable)
install(DIRECTORY src/flyweight TYPE INCLUDE FILES_MATCHING PATTERN *.h PATTERN *-inl.h EXCLUDE
  REGEX "cuda/(programs|team|vectors).h" EXCLUDE)
install(EXPORT flyweight-targets NAMESPACE flyweight:: DESTINATION "${package_folder}")

configure_file(cmake/flyweight-config.cmake.in flyweight-config.cmake @ONLY)
write_basic_package_version_file(flyweight-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/ImportTorch.cmake "${PROJECT_BINARY_DIR}/flyweight-config.cmake"
  "${PROJECT_BINARY_DIR}/flyweight-config-version.cmake" DESTINATION "${package_folder}")
