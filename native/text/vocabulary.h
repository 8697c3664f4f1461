// The tokens of a BPE vocabulary: from one word to ids, and from ids to text.
#pragma once
#include <queue>
#include <tuple>

#include "archive.h"
#include "text/unicode.h"

namespace foretree::native {

class Vocabulary {
 public:
  enum Flag { kSilent = 1, kByte = 2, kTag = 4 };  // it has no text in a stream; is a byte of fallback; marks a reply

  Vocabulary(const Json& description, ArchiveReader& tables)
      : spellings_(tables, "spellings"),
        pieces_(tables, "pieces"),
        flags_(tables.read<uint8_t>("flags")),
        piece_tokens_(tables.read_below("piece_tokens", flags_.size())),
        merges_(tables.read_below("merges", INT32_MAX)),
        fallback_(tables.read<Token>("fallback")),
        unknown_(whole(description.at("unknown"), -1, INT32_MAX)),
        byte_level_(description.at("byte_level")),
        ignore_merges_(description.at("ignore_merges")),
        fuse_unknown_(description.at("fuse_unknown")),
        strips_(description.at("strips")) {
    require_sound(
        spellings_.count() == flags_.size() && pieces_.count() == piece_tokens_.size() && fallback_.size() == 256,
        "its text tables differ in size");
    for (size_t at = 0; at < pieces_.count(); ++at) longest_piece = std::max(longest_piece, pieces_[at].size());
  }

  // A model's vocabulary may be padded beyond its tokenizer's.
  bool is(Token token, Flag flag) const {
    return (size_t(token) < flags_.size() ? flags_[token] : int(kSilent)) & flag;
  }
  std::string_view spelling(Token token) const { return size_t(token) < flags_.size() ? spellings_[token] : ""; }

  void encode(std::string_view word, Tokens& ids) const {
    if (const Token token = ignore_merges_ ? find(word) : -1; token >= 0) return ids.push_back(token);
    for (const Token token : merged(characters_of(word))) {
      if (token >= 0) ids.push_back(token);
    }
  }

  std::string decode(Span<const Token> tokens) const {
    std::string text, bytes;
    const auto end_bytes = [&] {  // one bad byte of fallback spoils its whole run
      const bool is_whole = is_utf8(bytes);
      for (const char& byte : bytes) text += is_whole ? std::string_view(&byte, 1) : kReplacement;
      bytes.clear();
    };
    for (const Token& token : tokens) {
      if (!is(token, kByte)) end_bytes();
      (is(token, kByte) ? bytes : text) += spelling(token);
      if (&token == tokens.data && strips_ == "first token's spaces") {
        text.erase(std::remove(text.begin(), text.end(), ' '), text.end());
      }
    }
    end_bytes();
    return repaired(text.substr(strips_ == "one space" && text[0] == ' '));
  }

  size_t longest_piece = 1;

 private:
  class Strings {
   public:
    Strings(ArchiveReader& tables, const std::string& name)
        : bytes_(tables.read<char>(name)), starts_(tables.read_below(name + "_starts", bytes_.size() + 1)) {
      require_sound(!starts_.empty() && std::is_sorted(starts_.begin(), starts_.end()), "its strings are out of order");
    }
    size_t count() const { return starts_.size() - 1; }
    std::string_view operator[](size_t at) const {
      return {bytes_.data() + starts_[at], size_t(starts_[at + 1] - starts_[at])};
    }

   private:
    std::vector<char> bytes_;
    Tokens starts_;
  };

  // The place of the key among `count` sorted ones, or -1.
  template <class Key, class KeyAt>
  static int64_t search(size_t count, Key key, KeyAt key_at) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
      const size_t middle = (low + high) / 2;
      key_at(middle) < key ? low = middle + 1 : high = middle;
    }
    return low < count && key_at(low) == key ? int64_t(low) : -1;
  }

  Token find(std::string_view piece) const {
    const int64_t at = search(pieces_.count(), piece, [&](size_t at) { return pieces_[at]; });
    return at < 0 ? -1 : piece_tokens_[at];
  }

  // As the library `tokenizers` does, an unknown token waits for the next known one.
  Tokens characters_of(std::string_view word) const {
    Tokens tokens;
    bool is_waiting = false;
    for (size_t at = 0, end; at < word.size(); at = end) {
      for (end = at + 1; !byte_level_ && end < word.size() && continues_character(word[end]);) ++end;
      const std::string_view character = word.substr(at, end - at);
      if (const Token token = find(character); token >= 0) {
        if (std::exchange(is_waiting, false)) tokens.push_back(unknown_);
        tokens.push_back(token);
      } else if (std::all_of(character.begin(), character.end(), [&](uint8_t byte) { return fallback_[byte] >= 0; })) {
        for (const uint8_t byte : character) tokens.push_back(fallback_[byte]);
      } else if (unknown_ >= 0 && std::exchange(is_waiting, true) && !fuse_unknown_) {
        tokens.push_back(unknown_);
      }
    }
    if (is_waiting) tokens.push_back(unknown_);
    return tokens;
  }

  // The lowest rank first, and then the leftmost. A token that went into the one before it becomes -1.
  Tokens merged(Tokens tokens) const {
    const int count = tokens.size();
    std::vector<int> previous(count + 1), next(count);
    for (int at = 0; at < count; ++at) previous[at] = at - 1, next[at] = at + 1;
    using Merge = std::tuple<int, int, Token>;  // a rank, a place and a result
    const auto merge_at = [&](int left) -> Merge {
      if (left < 0 || next[left] == count) return {0, left, -1};
      const int64_t row = search(merges_.size() / 4, std::pair(tokens[left], tokens[next[left]]),
                                 [&](size_t at) { return std::pair(merges_[4 * at], merges_[4 * at + 1]); });
      return row < 0 ? Merge(0, left, -1) : Merge(merges_[4 * row + 2], left, merges_[4 * row + 3]);
    };
    std::priority_queue<Merge, std::vector<Merge>, std::greater<>> queue;
    const auto offer = [&](int left) {
      if (const Merge merge = merge_at(left); std::get<2>(merge) >= 0) queue.push(merge);
    };
    for (int at = 0; at < count; ++at) offer(at);
    while (!queue.empty()) {
      const auto [rank, left, result] = queue.top();
      queue.pop();
      if (std::get<2>(merge_at(left)) != result) continue;  // its tokens have changed since
      tokens[left] = result, tokens[next[left]] = -1;
      next[left] = next[next[left]], previous[next[left]] = left;
      offer(previous[left]), offer(left);
    }
    return tokens;
  }

  Strings spellings_, pieces_;  // by token; and in the order of their bytes
  std::vector<uint8_t> flags_;
  Tokens piece_tokens_, merges_, fallback_;  // a merge is its left, its right, its rank and its result
  Token unknown_;
  bool byte_level_, ignore_merges_, fuse_unknown_;
  std::string strips_;
};

}  // namespace foretree::native
