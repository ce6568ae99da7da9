cmake_minimum_required(VERSION 3.14)
set(CMAKE_CXX_ABI_COMPILED ON) # these two skip CMake's trial builds, which would double the time
set(CMAKE_CXX_COMPILER_WORKS ON)
project(standin CXX)

add_library(llama src/llama.cpp src/llama-vocab.cpp)
target_include_directories(llama PUBLIC include)

add_executable(llama-tokenize tools/tokenize/tokenize.cpp)
target_link_libraries(llama-tokenize llama)
