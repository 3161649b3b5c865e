# Builds against an installed Tidegate:
#     cmake -S ffi/examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
#     cmake --build build/examples
cmake_minimum_required(VERSION 3.19)
project(tidegate_examples C CXX)

find_package(tidegate 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(prefork_server prefork_server.c)
target_link_libraries(prefork_server PRIVATE tidegate::tidegate)

add_executable(threads threads.cpp)
target_compile_features(threads PRIVATE cxx_std_17)
target_link_libraries(threads PRIVATE tidegate::static Threads::Threads)
