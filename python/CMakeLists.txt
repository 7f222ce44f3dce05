# pybind11 comes from torch's own headers, so that both sides agree on how a tensor is passed.
file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
Python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE flyweight flyweight_cli torch::torch_python)
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

# The package needs no path to torch's libraries: importing torch or _flyweight_start finds them.
install(TARGETS _core flyweight flyweight_executable DESTINATION flyweight COMPONENT python)
file(CONFIGURE OUTPUT built_for_torch.txt CONTENT "${TORCH_VERSION}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for_torch.txt" DESTINATION flyweight COMPONENT python)
