# The readers and the decoders are compiled again here, with coverage and sanitizers.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "FLYWEIGHT_FUZZ needs clang. Run scripts/fuzz.sh.")
endif()
set(library "${PROJECT_SOURCE_DIR}/src/flyweight")
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_compile_options(-Wno-deprecated-declarations)  # within libstdc++ 12's stable_sort
add_link_options(-fsanitize=fuzzer,address,undefined)

set(kernels convert instruction_set scratch unpack)
list(TRANSFORM kernels REPLACE .+ "${library}/kernels/cpu/\\0.cc")
add_library(fuzzed_kernels OBJECT ${kernels})
foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS)
  set_property(TARGET fuzzed_kernels PROPERTY ${property} "$<TARGET_PROPERTY:flyweight_kernels,${property}>")
endforeach()
target_compile_options(fuzzed_kernels PRIVATE "$<TARGET_PROPERTY:flyweight_kernels,COMPILE_OPTIONS>")

file(GLOB_RECURSE readers CONFIGURE_DEPENDS
  "${library}/adapters/*.cc" "${library}/io/*.cc" "${library}/quant/*.cc")
list(FILTER readers EXCLUDE REGEX
  "/(convert|live_weight|merge|merge_file|png|recipe|rewriter|stack)\\.cc$")
add_library(fuzzed_readers OBJECT ${readers} "${library}/kernels/cuda/absent.cc"
  "${library}/text/json_limits.cc")
target_include_directories(fuzzed_readers PUBLIC "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(fuzzed_readers
  PUBLIC torch::c10 torch::torch_cpu PRIVATE nlohmann_json::nlohmann_json flyweight::pcre2
  flyweight::utf8proc)
target_precompile_headers(fuzzed_readers PRIVATE <ATen/core/Tensor.h> <algorithm> <filesystem> <map> <set>)

add_library(fuzz_input OBJECT input.cc)
target_link_libraries(fuzz_input PRIVATE fuzzed_readers)

# Without coverage, or the fuzzer would explore the mutator.
add_library(safetensors_mutator OBJECT safetensors_mutator.cc)
target_link_libraries(safetensors_mutator PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(safetensors_mutator PRIVATE -fno-sanitize=fuzzer-no-link,undefined)

# A file's first bytes choose its reader, so these two differ only in their seeds and mutations.
add_executable(fuzz_gguf checkpoint.cc)
add_executable(fuzz_safetensors checkpoint.cc $<TARGET_OBJECTS:safetensors_mutator>)
add_executable(fuzz_adapter adapter.cc $<TARGET_OBJECTS:safetensors_mutator>)
foreach(target fuzz_adapter fuzz_gguf fuzz_safetensors)
  target_link_libraries(${target} PRIVATE fuzz_input fuzzed_readers fuzzed_kernels hwy::hwy)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endforeach()
