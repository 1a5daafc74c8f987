# cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=DIR, where DIR is the prefix of scripts/install.
cmake_minimum_required(VERSION 3.16)
project(examples C CXX)
find_package(Cofferdam 0.1 REQUIRED)

add_executable(nested nested.c)
target_link_libraries(nested Cofferdam::cofferdam)

add_executable(nested_static nested.c)
target_link_libraries(nested_static Cofferdam::cofferdam_static)

add_executable(checksum checksum.cpp)
target_compile_features(checksum PRIVATE cxx_std_20)
target_link_libraries(checksum Cofferdam::cofferdam)
