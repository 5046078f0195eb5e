# Builds the extension `_C` against an installed torch, and the unit tests of `core`.
# python/bucketred/_build runs this at install or at first import, and sets the options.
cmake_minimum_required(VERSION 3.25)
project(bucketred LANGUAGES CXX)

set(BUCKETRED_TORCH_DIR "" CACHE PATH "torch's package folder; without it only core is built")
set(BUCKETRED_PYTHON_INCLUDE "" CACHE PATH "The folder that holds Python.h")
set(BUCKETRED_NVTX_INCLUDE "" CACHE PATH "The folder that holds nvtx3, if there is one")
option(BUCKETRED_CUDA "Launch the CUDA kernels" OFF)
option(BUCKETRED_WERROR "Treat compiler warnings as errors" OFF)
option(BUCKETRED_CORE_TESTS "Build the tests of core, under ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${BUCKETRED_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Most of a file's time goes on headers and templates, so a folder compiles as one unit.
# The files of a folder therefore cannot give two private things the same name.
set(one_unit UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/*.cpp)
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC csrc)
set_target_properties(core PROPERTIES ${one_unit})

if(BUCKETRED_CORE_TESTS)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(core PUBLIC ${sanitizers} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  target_link_options(core PUBLIC ${sanitizers})
  file(GLOB test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources} csrc/diagnostics/journal.cpp)
  set_target_properties(core_tests PROPERTIES ${one_unit})
  find_package(Threads REQUIRED)
  target_link_libraries(core_tests PRIVATE core Threads::Threads)
endif()

if(NOT BUCKETRED_TORCH_DIR)
  return()
endif()

# torch's own CMake package is not used: for a CUDA build of torch it demands a whole toolkit.
# Its include folder also has the pybind11 that torch was built with, which is the one we need.
add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE
  ${BUCKETRED_TORCH_DIR}/include ${BUCKETRED_PYTHON_INCLUDE})
target_include_directories(torch_headers INTERFACE csrc)
target_compile_definitions(torch_headers INTERFACE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)

file(GLOB sources CONFIGURE_DEPENDS
  csrc/autograd/*.cpp csrc/kernels/*.cpp csrc/comm/*.cpp csrc/reducer/*.cpp csrc/replicate/*.cpp
  csrc/shard/*.cpp csrc/diagnostics/*.cpp csrc/bindings/*.cpp)
set(loop_sources csrc/diagnostics/floor.cpp csrc/kernels/cpu.cpp csrc/kernels/slices.cpp
  csrc/kernels/sum.cpp csrc/kernels/tiles_on_cpu.cpp)
list(TRANSFORM loop_sources PREPEND ${PROJECT_SOURCE_DIR}/)
list(REMOVE_ITEM sources ${loop_sources})

# No fused multiply-add: ranks on different processors must round alike.
add_library(loops OBJECT ${loop_sources})
target_link_libraries(loops PRIVATE torch_headers)
target_compile_options(loops PRIVATE -ffp-contract=off -fno-trapping-math -fno-strict-aliasing)
set_source_files_properties(csrc/diagnostics/floor.cpp csrc/kernels/cpu.cpp csrc/kernels/slices.cpp
  csrc/kernels/sum.cpp PROPERTIES COMPILE_OPTIONS -O3)

# Shared memory's protocol has no tensors in it, and compiles much faster without their header.
file(GLOB shm_sources CONFIGURE_DEPENDS csrc/comm/shm/*.cpp)
add_library(shm OBJECT ${shm_sources})
target_link_libraries(shm PRIVATE torch_headers)

file(GLOB monitor_sources CONFIGURE_DEPENDS csrc/monitor/*.cpp)
add_library(monitor OBJECT ${monitor_sources})
target_include_directories(monitor PRIVATE csrc)
set_target_properties(monitor PROPERTIES ${one_unit})

add_library(_C MODULE ${sources})
set_target_properties(_C PROPERTIES PREFIX "" SUFFIX ".so" SKIP_BUILD_RPATH ON)
target_precompile_headers(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<ATen/core/Tensor.h$<ANGLE-R>>")
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  string(REGEX REPLACE ".*/([^/]+)/[^/]+$" "\\1" folder "${source}")
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_link_directories(_C PRIVATE ${BUCKETRED_TORCH_DIR}/lib)
target_link_libraries(_C PRIVATE core monitor loops shm torch_headers c10 torch_cpu torch_python
  ${CMAKE_DL_LIBS})

# at::parallel_for is inline OpenMP. Only GCC's runtime is the one that torch has loaded.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(loops PRIVATE -fopenmp)
  # Jamming turns a sum of four ranks or more into scalar code.
  target_compile_options(loops PRIVATE -fno-loop-unroll-and-jam)
  target_link_options(_C PRIVATE $<HOST_LINK:-fopenmp>)
endif()

# The kernels themselves are compiled apart, by python/bucketred/_build, and launched through the
# driver. So this needs no CUDA toolkit, and the binary is the same for every card.
if(BUCKETRED_CUDA)
  target_compile_definitions(_C PRIVATE BUCKETRED_CUDA)
  target_include_directories(_C SYSTEM PRIVATE ${BUCKETRED_NVTX_INCLUDE})
endif()
