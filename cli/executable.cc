#include "cli/main.h"

int main(int argc, char** argv) { return flyweight::cli::run({argv + 1, argv + argc}); }
