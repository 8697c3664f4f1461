# Clients of the C interface.
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE foretree libraries)
target_compile_options(driver PRIVATE -O0)
add_executable(misuse misuse.cpp)
target_link_libraries(misuse PRIVATE foretree Threads::Threads)

# Programs that look inside the library.
if(CMAKE_CXX_FLAGS MATCHES "sanitize=address")
  foreach(program fuzz guesses latency)
    add_executable(${program} ${program}.cpp)
    target_link_libraries(${program} PRIVATE internals)
  endforeach()
  target_compile_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
