#include "flyweight/quant/output_recycler.h"

#include <gtest/gtest.h>

namespace flyweight {
namespace {

at::Tensor four_mebibytes() { return OutputRecycler::empty({1024, 1024}, at::kFloat); }

TEST(OutputRecycler, ReusesOnlyWhatNoViewHolds) {
  const OutputRecycler recycler(8 << 20);
  at::Tensor row = four_mebibytes().fill_(1)[0];
  const c10::StorageImpl* first = row.storage().unsafeGetStorageImpl();
  const at::Tensor second = four_mebibytes().fill_(2);
  EXPECT_EQ(row.sum().item<float>(), 1024);
  row.reset();
  const at::Tensor third = four_mebibytes();
  EXPECT_EQ(third.storage().unsafeGetStorageImpl(), first);
  EXPECT_TRUE(third.is_contiguous() && third.sizes() == second.sizes());
}

TEST(OutputRecycler, HoldsNoMoreThanItsLimitAndNothingAfterItsEnd) {
  at::Tensor within;
  {
    const OutputRecycler recycler(6 << 20);
    within = four_mebibytes();
    EXPECT_FALSE(within.storage().unique());
    EXPECT_TRUE(four_mebibytes().storage().unique());
  }
  EXPECT_TRUE(within.storage().unique());
}

}  // namespace
}  // namespace flyweight
