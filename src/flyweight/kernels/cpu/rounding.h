#pragma once

#include "flyweight/kernels/cpu/thread_pool.h"
#include "flyweight/kernels/merged.h"

namespace flyweight::kernels {

void run(const MeasureMerged& job, const ThreadPool& pool);
void run(const RoundMerged& job, const ThreadPool& pool);

}  // namespace flyweight::kernels
