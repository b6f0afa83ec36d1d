# The C examples and the CPU form of the C++ one, against an installed r4d:
#
#   cmake -S ffi-examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.16)
project(r4d_examples C CXX)

find_package(r4d 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(all_reduce all_reduce.c)
target_link_libraries(all_reduce PRIVATE r4d::r4d)

add_executable(vllm_host vllm_host/main.cpp)
target_compile_features(vllm_host PRIVATE cxx_std_17)
target_link_libraries(vllm_host PRIVATE r4d::r4d Threads::Threads)

# It loads the library itself, so it takes only the header.
add_executable(probe probe.c)
target_include_directories(probe PRIVATE $<TARGET_PROPERTY:r4d::r4d,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(probe PRIVATE ${CMAKE_DL_LIBS})
