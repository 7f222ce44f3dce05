# The kernels know nothing of torch, and are compiled once for each instruction set.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS flyweight/kernels/cpu/*.cc)
add_library(flyweight_kernels OBJECT ${kernel_sources})
target_include_directories(flyweight_kernels PUBLIC .)
target_link_libraries(flyweight_kernels PRIVATE hwy::hwy)
target_compile_definitions(flyweight_kernels PRIVATE
  HWY_WANT_AVX3_DL
  "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
# Fusing a multiply and an add at the compiler's whim would make bytes depend on the processor.
target_compile_options(flyweight_kernels PRIVATE -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The oldest instruction set that is built. The codecs need real vectors.
  target_compile_options(flyweight_kernels PRIVATE -mssse3)
endif()

if(FLYWEIGHT_HAS_CUDA)
  add_library(flyweight_cuda STATIC flyweight/kernels/cuda/launch.cu)
  # Without fused multiply-adds, merging gives the CPU's bytes.
  target_compile_options(flyweight_cuda PRIVATE --expt-relaxed-constexpr --fmad=false --threads=0
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${FLYWEIGHT_TESTS}>:--Werror=all-warnings -Xptxas=--warning-as-error>)
else()
  add_library(flyweight_cuda STATIC flyweight/kernels/cuda/absent.cc)
endif()
target_include_directories(flyweight_cuda PRIVATE .)

# Shared, so that algebras, which only register themselves, are never dropped by a linker.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS flyweight/*.cc)
list(FILTER sources EXCLUDE REGEX /src/flyweight/kernels/)
add_library(flyweight SHARED ${sources} $<TARGET_OBJECTS:flyweight_kernels>)
add_library(flyweight::flyweight ALIAS flyweight)
target_include_directories(flyweight PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_features(flyweight PUBLIC cxx_std_20)
target_link_libraries(flyweight
  PUBLIC torch::c10 torch::torch_cpu
  PRIVATE flyweight_cuda hwy::hwy nlohmann_json::nlohmann_json flyweight::pcre2 flyweight::utf8proc PNG::PNG)
# Nothing calls into libtorch, but loading it is what registers CUDA.
target_link_libraries(flyweight PRIVATE -Wl,--push-state,--no-as-needed torch::torch -Wl,--pop-state)
target_precompile_headers(flyweight PRIVATE <ATen/core/Tensor.h> <algorithm> <filesystem> <map> <set>)
target_compile_options(flyweight PRIVATE $<$<CONFIG:Release>:-O2>)
