cmake_minimum_required(VERSION 3.20)
project(foretree LANGUAGES NONE)

option(FORETREE_KERNELS "Build the CPU kernels; without them, only portable graphs run" ON)
include(CheckLanguage)
check_language(CXX)
if(NOT FORETREE_KERNELS OR NOT CMAKE_CXX_COMPILER)
  message(WARNING "Foretree is installed without its CPU kernels, which need GCC 11 or later, or Clang")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(MSVC)
  message(FATAL_ERROR "Foretree's kernels need GCC 11 or later, or Clang")
endif()

# Contraction would fuse different products on different CPUs, and results must agree bit for bit.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)
include_directories(kernels)

find_package(Threads REQUIRED)
add_library(compute STATIC kernels/kernels.cpp kernels/workers.cpp)
target_link_libraries(compute PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT kernels/instruction_set.cpp)
  target_compile_definitions(${name} PRIVATE FORETREE_SET=${name} FORETREE_SET_HEADER="simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(compute PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the deliberately undefined operands inside its own AVX-512 intrinsics.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

add_library(foretree_kernels MODULE kernels/ort/library.cpp)
target_link_libraries(foretree_kernels PRIVATE compute)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT FORETREE_KERNEL_TESTS)
  # So that a wheel does not depend on the C++ library of the machine that built it.
  target_link_options(foretree_kernels PRIVATE -static-libstdc++ -static-libgcc -Wl,--exclude-libs,libstdc++.a)
endif()
install(TARGETS foretree_kernels LIBRARY DESTINATION foretree/kernels)

option(FORETREE_KERNEL_TESTS "Build the kernels' stand-alone test" OFF)
if(FORETREE_KERNEL_TESTS)
  add_executable(kernel_hashes tests/kernels/hashes.cpp)
  target_link_libraries(kernel_hashes PRIVATE compute)
endif()
