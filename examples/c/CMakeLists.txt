# cmake -S examples/c -B out -DRELEASE=gemmery_bf16_rcr_cpu -DCMAKE_PREFIX_PATH=<the release folder>
cmake_minimum_required(VERSION 3.16)
project(multiply C)
find_package(${RELEASE} REQUIRED)
add_executable(multiply multiply.c)
target_link_libraries(multiply PRIVATE ${RELEASE}::gemmery)
