# `python -m flyweight` and the executable run the same code.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX /executable.cc$)
add_library(flyweight_cli STATIC ${sources})
target_include_directories(flyweight_cli PUBLIC ..)
target_link_libraries(flyweight_cli PUBLIC flyweight PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(flyweight_cli PRIVATE
  FLYWEIGHT_VERSION="${PROJECT_VERSION}" FLYWEIGHT_TORCH_VERSION="${TORCH_VERSION}")
target_compile_options(flyweight_cli PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(flyweight_executable executable.cc)
target_link_libraries(flyweight_executable PRIVATE flyweight_cli)
set_target_properties(flyweight_executable PROPERTIES
  OUTPUT_NAME flyweight RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
