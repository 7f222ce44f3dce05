cmake_minimum_required(VERSION 3.25)
project(draw LANGUAGES CXX)

find_package(flyweight REQUIRED)
add_executable(draw draw.cc)
target_link_libraries(draw PRIVATE flyweight::flyweight)
