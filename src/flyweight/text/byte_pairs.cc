#include "flyweight/text/byte_pairs.h"

#include <functional>
#include <numeric>
#include <queue>
#include <tuple>

namespace flyweight::tokenizing {
namespace {

std::uint64_t key_of(std::uint32_t left, std::uint32_t right) {
  return std::uint64_t{left} << 32 | right;
}

}  // namespace

void BytePairs::add_rule(std::int32_t left, std::int32_t right, std::int32_t merged) {
  rules_[key_of(left, right)] = {next_rank_++, merged};
}

const BytePairs::Rule* BytePairs::find(std::int32_t left, std::int32_t right) const {
  const auto found = rules_.find(key_of(left, right));
  return found == rules_.end() ? nullptr : &found->second;
}

std::vector<std::int32_t> BytePairs::merge(std::vector<std::int32_t> word) const {
  // A merged pair stays in its left place. The links skip the places that are gone.
  constexpr std::int32_t kGone = -1;
  const std::int64_t size = std::ssize(word);
  std::vector<std::int64_t> previous(size);
  std::vector<std::int64_t> next(size);
  std::iota(previous.begin(), previous.end(), std::int64_t{-1});
  std::iota(next.begin(), next.end(), std::int64_t{1});
  const auto rule_at = [&](std::int64_t place) {
    return place < 0 || next[place] == size ? nullptr : find(word[place], word[next[place]]);
  };

  using Candidate = std::tuple<std::int32_t, std::int64_t, std::int32_t>;  // rank, place, merged
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](std::int64_t place) {
    if (const Rule* rule = rule_at(place)) queue.emplace(rule->rank, place, rule->merged);
  };
  for (std::int64_t place = 0; place < size; ++place) offer(place);

  while (!queue.empty()) {
    const auto [rank, place, merged] = queue.top();
    queue.pop();
    const Rule* rule = rule_at(place);
    if (!rule || rule->merged != merged) continue;  // another merge took one of the pair
    word[place] = merged;
    word[next[place]] = kGone;
    next[place] = next[next[place]];
    if (next[place] < size) previous[next[place]] = place;
    offer(previous[place]);
    offer(place);
  }
  std::erase(word, kGone);
  return word;
}

}  // namespace flyweight::tokenizing
