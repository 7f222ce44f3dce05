#include "flyweight/adapters/report.h"

#include <sstream>

#include "flyweight/io/text.h"

namespace flyweight {
namespace {

/// "4, 8", or "4 to 128" when there are many.
template <class Number>
std::string range_text(const std::set<Number>& values) {
  std::ostringstream text;
  text.precision(4);
  if (values.size() > 3) {
    text << *values.begin() << " to " << *values.rbegin();
  } else {
    for (const Number value : values) text << (value == *values.begin() ? "" : ", ") << value;
  }
  return text.str();
}

}  // namespace

void AdapterReport::add(const AdapterLayer& layer) {
  applied.insert(applied.end(), layer.keys.begin(), layer.keys.end());
  dialects.insert(layer.name.dialect);
  for (const auto* patches : {&layer.weight_patches, &layer.bias_patches}) {
    for (const Patch& patch : *patches) {
      ++algebras[std::string(patch.algebra->name())];
      if (const std::int64_t rank = patch.algebra->rank(patch); rank > 0) ranks.insert(rank);
      if (!patch.algebra->follows_storage()) scales.insert(patch.scale);
    }
  }
}

std::int64_t AdapterReport::skipped_count() const {
  std::int64_t count = 0;
  for (const auto& [reason, keys] : skipped) count += std::ssize(keys);
  return count;
}

std::string AdapterReport::problems() const {
  constexpr std::size_t kMostReasons = 8;
  std::ostringstream text;
  std::size_t shown = 0;
  for (const auto& [reason, keys] : skipped) {
    if (shown++ == kMostReasons) {
      text << "\n  and tensors skipped for " << skipped.size() - kMostReasons << " more reasons";
      break;
    }
    text << "\n  skipped " << keys.size() << " (" << reason << "): " << some_of(keys);
  }
  for (const std::string& warning : warnings) text << "\n  " << warning;
  return text.str();
}

std::string AdapterReport::summary() const {
  std::ostringstream text;
  text << applied.size() << " of " << std::ssize(applied) + skipped_count() << " tensors apply";
  if (!parameters.empty()) text << ", to " << parameters.size() << " of the model's";
  std::string separator = "\n  algebras: ";
  for (const auto& [name, count] : algebras)
    text << std::exchange(separator, ", ") << name << " (" << count << ")";
  separator = "\n  dialect: ";
  for (const std::string& dialect : dialects) text << std::exchange(separator, ", ") << dialect;
  if (!ranks.empty()) text << "\n  rank: " << range_text(ranks);
  if (!scales.empty()) text << "\n  scale: " << range_text(scales);
  for (const std::string& note : notes) text << "\n  " << note;
  return text.str();
}

}  // namespace flyweight
