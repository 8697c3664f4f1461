// UTF-8.
#pragma once
#include <utf8proc.h>

#include <memory>

#include "support.h"

namespace foretree::native {

constexpr std::string_view kReplacement = "\uFFFD";

inline bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

// The bytes of the first character; not positive if it is no UTF-8.
inline int first_character(std::string_view text, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &character);
}

inline bool is_utf8(std::string_view text) {
  for (int32_t size, character; !text.empty(); text.remove_prefix(size)) {
    if ((size = first_character(text, character)) <= 0) return false;
  }
  return true;
}

// With a replacement character for each broken one, as Unicode recommends and the Python runtime does.
inline std::string repaired(const std::string& bytes) {
  return is_utf8(bytes)
             ? bytes
             : Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

// Where the character before `end` begins.
inline size_t previous_character(std::string_view text, size_t end) {
  while (end && continues_character(text[--end])) continue;
  return end;
}

// The bytes of the first character if it is white space, or 0.
inline int leading_space(std::string_view text) {
  int32_t character;
  const int size = first_character(text, character);
  if (size <= 0) return 0;
  const auto kind = utf8proc_category(character);
  const bool is_separator =
      kind == UTF8PROC_CATEGORY_ZS || kind == UTF8PROC_CATEGORY_ZL || kind == UTF8PROC_CATEGORY_ZP;
  return is_separator || (character >= '\t' && character <= '\r') || character == 0x85 ? size : 0;
}

inline std::string composed(std::string_view text, bool compatibility) {
  uint8_t* result = nullptr;
  const auto options = utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  const auto size = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &result, options);
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  if (size < 0) throw std::bad_alloc();
  return {reinterpret_cast<char*>(result), size_t(size)};
}

}  // namespace foretree::native
