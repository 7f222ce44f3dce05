#include "flyweight/io/config.h"

#include <c10/util/Exception.h>

#include "flyweight/io/json.h"

namespace flyweight {

struct Config::Contents {
  Json::object_t members;
};

Config::Config(const std::filesystem::path& path) : path_(path) {
  if (!std::filesystem::exists(path)) return;
  contents_ = read_json(read_small_file(path), path.string(), [](const Json& json) {
    return std::make_shared<const Contents>(Contents{json.get<Json::object_t>()});
  });
}

template <class T>
std::optional<T> Config::get(const std::string& key) const {
  if (!contents_) return std::nullopt;
  const auto found = contents_->members.find(key);
  if (found == contents_->members.end() || found->second.is_null()) return std::nullopt;
  const Json& value = found->second;
  try {
    T result = value.get<T>();
    TORCH_CHECK_VALUE(Json(result) == value, "In ", path_.string(), ", ", key, " cannot be ",
                      value.dump().substr(0, 80), ".");
    return result;
  } catch (const Json::exception& error) {
    throw_malformed(c10::str("In ", path_.string(), ", ", key), error);
  }
}

template std::optional<bool> Config::get(const std::string&) const;
template std::optional<std::int64_t> Config::get(const std::string&) const;
template std::optional<double> Config::get(const std::string&) const;
template std::optional<std::string> Config::get(const std::string&) const;
template std::optional<std::vector<std::int64_t>> Config::get(const std::string&) const;

}  // namespace flyweight
