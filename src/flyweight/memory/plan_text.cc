#include <algorithm>
#include <map>

#include "flyweight/io/json.h"
#include "flyweight/io/text.h"
#include "flyweight/memory/plan.h"

namespace flyweight {
namespace {

using Table = std::vector<std::vector<std::string>>;

std::string aligned(const Table& table) {
  std::vector<std::size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text +=
          row[i] + (i + 1 < row.size() ? std::string(widths[i] - row[i].size() + 2, ' ') : "\n");
    }
  }
  return text;
}

}  // namespace

std::string Plan::text() const {
  struct Group {
    std::vector<std::string> names;
    std::int64_t bytes = 0;
  };
  std::map<std::tuple<std::string, std::string, std::string>, Group> groups;
  std::int64_t streamed_bytes = 0;
  for (const PlacedBlock& block : blocks) {
    Group& group = groups[{block.sizes.component, block.device, block.home_name()}];
    group.names.push_back(block.sizes.name.empty() ? "(top level)" : block.sizes.name);
    group.bytes += block.sizes.weight_bytes + block.sizes.fixed_bytes;
    if (block.streams()) streamed_bytes += block.sizes.weight_bytes;
  }
  Table places{{"Runs on", "Lives in", "Size", "Blocks"}};
  for (const auto& [key, group] : groups) {
    places.push_back(
        {std::get<1>(key), std::get<2>(key), size_text(group.bytes), some_of(group.names)});
  }
  Table uses{
      {"Memory", "Budget", "Weights", "Adapters, norms", "Staging", "Scratch", "Reserve", "Free"}};
  for (const MemoryUse& m : memories) {
    uses.push_back({m.name});
    for (const std::int64_t bytes : {m.budget_bytes, m.weight_bytes, m.fixed_bytes, m.staging_bytes,
                                     m.scratch_bytes, m.reserve_bytes, m.free_bytes()}) {
      uses.back().push_back(size_text(bytes));
    }
  }
  return aligned(places) + '\n' + aligned(uses) + '\n' +
         (streamed_bytes == 0 ? "Nothing is streamed."
                              : size_text(streamed_bytes) + " is streamed in each pass.") +
         (components_give_way ? " Idle models give way to the one that runs." : "");
}

std::string Plan::json() const {
  Json json{{"blocks", Json::array()}, {"components_give_way", components_give_way}};
  for (const PlacedBlock& block : blocks) {
    json["blocks"].push_back({{"name", block.sizes.name},
                              {"component", block.sizes.component},
                              {"device", block.device},
                              {"home", block.home_name()},
                              {"streams", block.streams()},
                              {"splits", block.sizes.splits},
                              {"bytes", block.sizes.weight_bytes + block.sizes.fixed_bytes}});
  }
  for (const MemoryUse& m : memories) {
    json["memories"].push_back({{"name", m.name},
                                {"budget_bytes", m.budget_bytes},
                                {"weight_bytes", m.weight_bytes},
                                {"fixed_bytes", m.fixed_bytes},
                                {"staging_bytes", m.staging_bytes},
                                {"scratch_bytes", m.scratch_bytes},
                                {"reserve_bytes", m.reserve_bytes}});
  }
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace flyweight
