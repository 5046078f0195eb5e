# The threads' tests under ThreadSanitizer, and with clang the fuzzer of core's decoders.
# tests/support/sanitizers.py builds and runs them.
cmake_minimum_required(VERSION 3.25)
project(bucketred_sanitizers LANGUAGES CXX)

set(BUCKETRED_TORCH_DIR "" CACHE PATH "torch's package folder, for c10's small vector")
set(BUCKETRED_SOURCES ${PROJECT_SOURCE_DIR}/../../csrc CACHE PATH "csrc, or a changed copy of it")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(csrc ${BUCKETRED_SOURCES})
set(core_tests ${PROJECT_SOURCE_DIR}/../core)
include_directories(${csrc} ${core_tests})
add_compile_options(-Wall -Wextra -g1 -D_GLIBCXX_ASSERTIONS)
find_package(Threads REQUIRED)

file(GLOB threaded CONFIGURE_DEPENDS ${csrc}/monitor/*.cpp ${csrc}/comm/shm/*.cpp
  ${PROJECT_SOURCE_DIR}/test_*.cpp)
add_executable(threads ${threaded} one_process.cpp ${core_tests}/main.cpp
  ${csrc}/core/control_channel.cpp)
set_target_properties(threads PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(threads SYSTEM PRIVATE ${BUCKETRED_TORCH_DIR}/include)
target_compile_options(threads PRIVATE -fsanitize=thread)
target_link_options(threads PRIVATE -fsanitize=thread LINKER:--wrap=mmap,--wrap=munmap,--wrap=fcntl)
target_link_libraries(threads PRIVATE ${BUCKETRED_TORCH_DIR}/lib/libc10.so Threads::Threads)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  file(GLOB core CONFIGURE_DEPENDS ${csrc}/core/*.cpp)
  add_executable(fuzz ${core} fuzz.cpp ${core_tests}/decoders.cpp ${core_tests}/support.cpp)
  set_target_properties(fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(fuzz PRIVATE ${sanitizers} -O1)
  target_link_options(fuzz PRIVATE ${sanitizers})
endif()
