# Cross-compiles the Arm kernels, with the package's own flags and link order, into the program `guest`.
cmake_minimum_required(VERSION 3.20)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(arm_guest LANGUAGES CXX)

include(../../../specdec/kernels/cpu/csrc/kernels.cmake)
add_executable(guest guest.cpp)
add_kernels(guest)
target_link_options(guest PRIVATE -static LINKER:--cref,-Map=guest.map)

# These compile in a fraction of the time.
foreach(name ${UNOPTIMIZED})
  target_compile_options(${name} PRIVATE -O0)
endforeach()

# For this machine, so not with the compiler above.
add_custom_command(OUTPUT host.so DEPENDS host.cpp guest
                   COMMAND c++ -std=c++20 -O1 -shared -fPIC -I${SOURCES} ${CMAKE_CURRENT_SOURCE_DIR}/host.cpp -o host.so)
add_custom_target(host ALL DEPENDS host.so)
