#pragma once

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/jobs.h"

namespace flyweight::kernels {

void run(const RowJob& job, const ThreadPool& pool);

}  // namespace flyweight::kernels
