// Turns text or messages into a prompt's ids, from a bundle's text tables. It cannot change, so any thread may use it.
#pragma once
#include <array>
#include <optional>
#include <set>

#include "text/chat.h"
#include "text/vocabulary.h"

namespace foretree::native {

struct AddedToken {
  std::string text;
  Token id;
  bool special, normalized, lstrip, rstrip;
};

class Tokenizer {
 public:
  Tokenizer(const Json& description, ArchiveReader& tables)
      : vocabulary(own(description), tables),
        normalizer_(own(description).at("normalizer")),
        pre_tokenizer_(own(description).at("pre_tokenizer")),
        before_(tokens_of(own(description).at("before"))),
        after_(tokens_of(own(description).at("after"))),
        chat_lacks_(description.value("chat_lacks", "")) {
    for (const Json& given : own(description).at("added")) {
      AddedToken token{given.at(0), Token(whole(given.at(1), 0, INT32_MAX)), given.at(2), given.at(3), given.at(4),
                       given.at(5)};
      if (token.text.empty()) continue;
      added_lengths_[uint8_t(token.text[0])].insert(token.text.size());
      added_.emplace(token.text, token);
    }
    for (const auto& [name, table] : field(description, "chat").items()) chats_.emplace(name, Chat(table));
    // The export ran these through the model's own tokenizer.
    for (const Json& check : own(description).at("checks")) {
      if (encode(check.at(0), kMaxTextBytes) != tokens_of(check.at(1))) {
        throw Error(FORETREE_UNSUPPORTED,
                    "the native runtime would not give this tokenizer's ids for " + check[0].dump());
      }
    }
  }

  bool chats() const { return !chats_.empty(); }

  // It gives up soon after `most` ids, so that a text that is far too long is refused quickly.
  Tokens encode(const std::string& text, size_t most) const {
    if (text.empty()) return {};
    Tokens ids = before_;
    encode(text, nullptr, most, ids);
    ids.insert(ids.end(), after_.begin(), after_.end());
    return ids;
  }

  // `thinking` is "default", "on" or "off". As in Python, a template that lacks the setting goes without.
  Tokens encode(const std::vector<Message>& messages, const std::string& thinking, size_t most) const {
    if (!chat_lacks_.empty()) throw Error(FORETREE_UNSUPPORTED, "the native runtime lacks " + chat_lacks_);
    require_argument(chats_.count("default"), "this model has no chat template: pass the prompt as text");
    const Rendering rendering = chats_.at(chats_.count(thinking) ? thinking : "default").render(messages);
    Tokens ids;
    encode(rendering.text, &rendering.is_content, most, ids);
    return ids;
  }

  // The longest added token at the start of the text, among those that are wanted.
  template <class Wanted>
  const AddedToken* added_at(std::string_view text, Wanted wanted) const {
    for (const size_t length : added_lengths_[uint8_t(text[0])]) {
      if (length > text.size()) continue;
      for (auto [found, end] = added_.equal_range(text.substr(0, length)); found != end; ++found) {
        if (wanted(found->second)) return &found->second;
      }
    }
    return nullptr;
  }

  const Vocabulary vocabulary;

 private:
  static const Json& own(const Json& description) {
    if (description.contains("tokenizer")) return description["tokenizer"];
    throw Error(FORETREE_UNSUPPORTED,
                "the native runtime lacks " + description.at("tokenizer_lacks").get<std::string>());
  }

  // Some added tokens are looked for before the text is normalized, and the rest after. A chat's special ones are all
  // looked for before, while it is still known which bytes came from a message.
  void encode(std::string_view text, const std::vector<bool>* is_content, size_t most, Tokens& ids) const {
    if (text.size() > kMaxTextBytes) throw Error(FORETREE_TOO_LONG, "the prompt is over the limit of 16 MiB");
    require_argument(is_utf8(text), "the prompt is not valid UTF-8");
    const auto is_early = [&](const AddedToken& token) { return !token.normalized || (is_content && token.special); };
    split(text, is_early, is_content, ids, [&](std::string_view raw) {
      const std::string normal = normalizer_.changed(raw);
      split(normal, std::not_fn(is_early), nullptr, ids, [&](std::string_view part) {
        if (ids.size() + part.size() / vocabulary.longest_piece > most) too_long(most);
        for (const std::string& word :
             pre_tokenizer_.words_of(part, raw.data() == text.data() && part.data() == normal.data())) {
          if (ids.size() > most) too_long(most);
          vocabulary.encode(word, ids);
        }
      });
    });
  }

  [[noreturn]] static void too_long(size_t most) {
    throw Error(FORETREE_TOO_LONG, "the prompt has more tokens than the context of " + std::to_string(most));
  }

  template <class Wanted, class Between>
  void split(std::string_view text, Wanted wanted, const std::vector<bool>* is_content, Tokens& ids,
             Between between) const {
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = added_at(text.substr(at), wanted);
      size_t start = at, end = at += token ? token->text.size() : 1;
      if (!token) continue;
      if (token->special && is_content && std::count(is_content->begin() + start, is_content->begin() + end, true))
        continue;
      while (token->lstrip && start > done && leading_space(text.substr(previous_character(text, start)))) {
        start = previous_character(text, start);
      }
      while (const int size = token->rstrip ? leading_space(text.substr(end)) : 0) end += size;
      if (done < start) between(text.substr(done, start - done));
      ids.push_back(token->id);
      done = end;
    }
    if (done < text.size()) between(text.substr(done));
  }

  Steps normalizer_, pre_tokenizer_;
  Tokens before_, after_;  // a text
  std::multimap<std::string, AddedToken, std::less<>> added_;
  std::array<std::set<size_t, std::greater<>>, 256> added_lengths_;  // by their first byte
  std::map<std::string, Chat> chats_;                                // by the setting of thinking
  std::string chat_lacks_;
};

}  // namespace foretree::native
