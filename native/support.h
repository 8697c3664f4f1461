// Errors, and views that check their bounds. Sizes come from files, so no array is reached in any other way.
#pragma once
#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "foretree.h"

namespace foretree::native {

using Json = nlohmann::json;
using Token = int32_t;
using Tokens = std::vector<Token>;

struct Error : std::runtime_error {
  Error(foretree_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  foretree_status status;
};

// A file contradicts itself. Whoever opened it says which.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require_argument(bool holds, const std::string& message) {
  if (!holds) throw Error(FORETREE_INVALID_ARGUMENT, message);
}

inline void require_sound(bool holds, const char* message) {
  if (!holds) throw Damage(message);
}

template <class Work>
auto blaming(const std::string& file, Work work) try {
  return work();
} catch (const Damage& error) {
  throw Error(FORETREE_BAD_FILE, file + " is damaged: " + error.what());
} catch (const Json::exception& error) {
  throw Error(FORETREE_BAD_FILE, file + " is damaged: " + error.what());
}

template <class T>
struct Span {
  T* data = nullptr;
  size_t size = 0;

  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& operator[](size_t at) const { return *part(at, 1).data; }
  Span part(size_t start, size_t count) const {
    require_sound(start <= size && count <= size - start, "an array is too short");
    return {data + start, count};
  }
  Span row(size_t index, size_t width) const { return part(index * width, width); }
  void fill(T value) const { std::fill(begin(), end(), value); }
  template <class Values>
  void assign(const Values& values) const {
    require_sound(size_t(values.end() - values.begin()) == size, "an array has the wrong size");
    std::copy(values.begin(), values.end(), data);
  }
};

template <class Container>
auto span(Container& values) {
  return Span<std::remove_pointer_t<decltype(values.data())>>{values.data(), values.size()};
}

template <class Container, class Value>
bool holds(const Container& values, const Value& value) {
  return std::find(std::begin(values), std::end(values), value) != std::end(values);
}

inline Json parse_json(std::string_view text) {
  constexpr int kMostNesting = 32;
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    require_sound(depth <= kMostNesting, "its JSON is nested too deeply");
    return true;
  });
}

inline int64_t whole(const Json& number, int64_t least, int64_t most) {
  if (!number.is_number_integer() || number.get<int64_t>() < least || number.get<int64_t>() > most) {
    throw Damage(number.dump().substr(0, 40) + " is not a whole number in its range");
  }
  return number;
}

inline Tokens tokens_of(const Json& list) {
  Tokens tokens;
  for (const Json& token : list) tokens.push_back(whole(token, 0, INT32_MAX));
  return tokens;
}

// Null if the object lacks it.
inline const Json& field(const Json& object, const std::string& key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace foretree::native
