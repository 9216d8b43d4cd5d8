cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

find_package(lowtide REQUIRED)
add_executable(user user.cc)
target_link_libraries(user PRIVATE lowtide::runtime)
