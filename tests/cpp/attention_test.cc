#include "flyweight/ops/attention.h"

#include <cmath>

#include "support.h"

namespace flyweight::testing {
namespace {

class Attention : public OnEachInstructionSet {
 protected:
  static double error(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      double scale) {
    const std::optional<at::Tensor> output = attention_on_cpu(query, key, value, scale);
    if (!output) return INFINITY;
    const at::Tensor logits = query.to(at::kDouble).matmul(key.to(at::kDouble).mT()).mul(scale);
    return relative_error(*output, logits.softmax(-1).matmul(value.to(at::kDouble)));
  }
};
RUN_ON_EACH_INSTRUCTION_SET(Attention);

TEST_P(Attention, MatchesFloat64OnRandomShapes) {
  for (int trial = 0; trial < 25; ++trial) {
    const std::int64_t keys = uniform(64, 600);
    const std::int64_t width = uniform(1, 256);
    const at::Tensor query = gaussian({2, uniform(64, 200), 2, width}).transpose(1, 2);
    const at::Tensor value = gaussian({2, 2, keys, uniform(1, 256)});
    const double scale = (trial % 2 == 0 ? 1 : -1) / std::sqrt(width);
    ASSERT_LT(error(query, gaussian({2, 2, keys, width}), value, scale), 1e-3)
        << query.sizes() << value.sizes();
  }
}

TEST_P(Attention, StaysAccurateFromFlatToPeakedWeightsOverManyKeys) {
  const at::Tensor query = gaussian({1, 3, 80, 128});
  const at::Tensor key = gaussian({1, 3, 4100, 128});
  const at::Tensor value = gaussian({1, 3, 4100, 128}).add_(1);
  value.select(3, 5).mul_(1e4);
  for (const double sharpness : {0.0, 0.1, 1.0, 3.0}) {
    EXPECT_LT(error(query, key, value, sharpness / std::sqrt(128)), 1e-3) << sharpness;
  }
}

TEST_P(Attention, OneKeyThatAllQueriesFavourDoesNotDrownTheRest) {
  for (const double lead : {5.0, 9.0, 11.0, 14.0}) {
    const at::Tensor query = gaussian({1, 1, 64, 64}, 0.3);
    const at::Tensor key = gaussian({1, 1, 1000, 64}, 0.3);
    const at::Tensor value = gaussian({1, 1, 1000, 64});
    query.select(3, 0).fill_(std::sqrt(lead));
    key.select(2, 200).select(2, 0).fill_(std::sqrt(lead));
    EXPECT_LT(error(query, key, value, 1), 1e-3) << lead;
  }
}

TEST_P(Attention, IsAccurateOrDeclinesWhenOneKeysValueIsTinyOrHuge) {
  for (const auto& [lead, gain] : {std::pair{9.0, 0.02}, {-20.0, 100.0}, {-20.0, 1e4}}) {
    const at::Tensor query = gaussian({1, 1, 64, 64}, 0.3);
    const at::Tensor key = gaussian({1, 1, 128, 64}, 0.3);
    const at::Tensor value = gaussian({1, 1, 128, 64});
    query.select(3, 0).fill_(3);
    key.select(2, 0).select(2, 0).fill_(lead / 3);
    value.select(2, 0).mul_(gain);
    const double found = error(query, key, value, 1);
    EXPECT_TRUE(std::isinf(found) || found < 1e-3) << lead << ' ' << found;
  }
}

TEST_P(Attention, TakesRowsOfZerosAndBf16) {
  const at::Tensor query = gaussian({1, 2, 100, 64});
  const at::Tensor key = gaussian({1, 2, 100, 64});
  query.select(2, 3).zero_();
  key.slice(2, 90).zero_();
  EXPECT_LT(error(query, key, key, 0.125), 1e-3);
  if (kernels::has_bf16_matrix_unit()) GTEST_SKIP() << "bf16 is left to torch on this processor";
  EXPECT_LT(error(query.to(at::kBFloat16), key.to(at::kBFloat16), key.to(at::kBFloat16), 0.125),
            2e-3);
}

TEST_P(Attention, LeavesToTorchWhatItCannotRound) {
  for (int which = 0; which < 3; ++which) {
    for (const float bad : {NAN, INFINITY, which < 2 ? 1e4F : 1e30F}) {
      const std::array inputs{gaussian({1, 1, 300, 64}), gaussian({1, 1, 300, 64}),
                              gaussian({1, 1, 300, 64})};
      inputs[which][0][0][299][7].fill_(bad);
      EXPECT_FALSE(attention_on_cpu(inputs[0], inputs[1], inputs[2], std::nullopt)) << which << bad;
    }
  }
}

}  // namespace
}  // namespace flyweight::testing
