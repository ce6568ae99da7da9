cmake_minimum_required(VERSION 3.14)
# These skip CMake's trial builds, which would take longer than all the rest. Clang takes gcc's flags.
set(CMAKE_CXX_COMPILER_ID_RUN ON)
set(CMAKE_CXX_COMPILER_ID GNU)
set(CMAKE_CXX_COMPILER_VERSION 9)
set(CMAKE_CXX_STANDARD_COMPUTED_DEFAULT 14)
set(CMAKE_CXX_EXTENSIONS_COMPUTED_DEFAULT ON)
set(CMAKE_EXECUTABLE_FORMAT ELF CACHE INTERNAL "")
set(CMAKE_CXX_ABI_COMPILED ON)
set(CMAKE_CXX_COMPILER_WORKS ON)
project(standin CXX)

add_library(llama src/llama.cpp src/llama-vocab.cpp)
target_include_directories(llama PUBLIC include)

add_executable(llama-tokenize tools/tokenize/tokenize.cpp)
target_link_libraries(llama-tokenize llama)
