// Incremental detokenization: never splits a character, and never leaks part of a stop string. It gives the text of
// runtime/text/stream.py. Tokens are decoded behind a few earlier ones, since the first token's space is special.
#pragma once
#include "text/tokenizer.h"

namespace foretree::native {

class TextStream {
 public:
  // The text continues the tokens `lead`. In a reply, a tag parts the text around it.
  TextStream(const Tokenizer& tokenizer, const Tokens& lead, const Words& stops, bool is_reply)
      : vocabulary_(tokenizer.vocabulary), stops_(stops), is_reply_(is_reply) {
    for (const std::string_view stop : stops) {
      std::string marked;
      for (size_t at = 0; at < stop.size();) {
        const AddedToken* token =
            tokenizer.added_at(stop.substr(at), [](const AddedToken& own) { return own.special; });
        if (token) named_.insert(token->id);
        marked += token ? mark_of(token->id) : std::string(1, stop[at]);
        at += token ? token->text.size() : 1;
      }
      if (marked != stop) stops_.push_back(marked);
    }
    std::copy_if(lead.end() - std::min(lead.size(), kCharacterTokens), lead.end(), std::back_inserter(window_),
                 [&](Token token) { return !vocabulary_.is(token, Vocabulary::kSilent); });
    while (decoded(0).find(kReplacement) != std::string::npos) window_.erase(window_.begin());
    settled_ = window_.size(), known_ = decoded(0);
  }

  // Returns whether a stop string has appeared.
  bool add(Token token) {
    if (named_.count(token) || (is_reply_ && vocabulary_.is(token, Vocabulary::kTag))) {
      settle(new_text());
      pending_ += mark_of(token);
    } else if (!vocabulary_.is(token, Vocabulary::kSilent)) {
      window_.push_back(token);
      std::string text = new_text();
      if (!is_unfinished(text) || is_whole()) {
        settle(text);
      } else if (window_.size() - settled_ > kMostWaiting) {
        shorten(text);
      } else {
        while (is_unfinished(text)) text = without_last(text);
        return cut_at_stop(pending_ + text);
      }
    }
    return cut_at_stop(pending_);
  }

  // Gives up waiting for the rest of a character. Returns whether that completes a stop string.
  bool finish() { return !std::exchange(ended_, true) && cut_at_stop(pending_ += new_text()); }

  // The text so far, less any ending that may turn out to begin a stop string.
  std::string take() {
    size_t certain = pending_.size();
    for (const std::string& stop : stops_) {
      size_t at = pending_.size() - std::min(pending_.size(), stop.size() - 1);
      while (stop.compare(0, pending_.size() - at, pending_, at)) ++at;
      if (!ended_) certain = std::min(certain, at);
    }
    std::string text = pending_.substr(0, certain);
    pending_.erase(0, certain);
    text.erase(std::remove_if(text.begin(), text.end(), [](uint8_t byte) { return byte >= kMarkByte; }), text.end());
    return text;
  }

 private:
  static constexpr size_t kCharacterTokens = 4, kMostWaiting = 32;
  static constexpr uint8_t kMarkByte = 0xF5;  // no UTF-8 has this byte or a higher one

  // A special token, among the pending text.
  static std::string mark_of(Token token) {
    std::string mark = "\xFF";
    for (int shift = 0; shift < 32; shift += 3) mark += char(kMarkByte + (token >> shift & 7));
    return mark;
  }
  static bool is_unfinished(const std::string& text) {
    return std::string_view(text).substr(previous_character(text, text.size())) == kReplacement;
  }
  static std::string without_last(const std::string& text) {
    return text.substr(0, previous_character(text, text.size()));
  }

  std::string decoded(size_t first) const {
    return vocabulary_.decode(span(window_).part(first, window_.size() - first));
  }

  std::string new_text() const {
    const std::string text = decoded(0);  // one bad byte of fallback can spoil even those that were shown
    return text.rfind(known_, 0) == 0 ? text.substr(known_.size()) : decoded(settled_);
  }

  // Whether the replacement character is one that the model wrote.
  bool is_whole() const {
    std::string bytes;
    for (size_t at = settled_; at < window_.size(); ++at) bytes += vocabulary_.spelling(window_[at]);
    return is_utf8(bytes);
  }

  void settle(const std::string& text) {
    if (text.empty()) return;
    window_.erase(window_.begin(), window_.begin() + settled_);
    settled_ = window_.size(), known_ = decoded(0), pending_ += text;
  }

  // Only the last character can still change. The first tokens stay too, since they may spoil a run of bytes.
  void shorten(const std::string& text) {
    pending_ += without_last(text);
    window_.erase(window_.begin() + settled_ + kCharacterTokens, window_.end() - kCharacterTokens);
    window_.erase(window_.begin(), window_.begin() + settled_);
    settled_ = 0, known_ = without_last(decoded(0));
  }

  bool cut_at_stop(const std::string& text) {
    size_t first = std::string::npos;
    for (const std::string& stop : stops_) first = std::min(first, text.find(stop));
    if (first != std::string::npos) pending_ = text.substr(0, first), ended_ = true;
    return first != std::string::npos;
  }

  const Vocabulary& vocabulary_;
  Words stops_;
  std::set<Token> named_;  // the special tokens in those
  bool is_reply_, ended_ = false;
  Tokens window_;
  size_t settled_;       // tokens of the window whose text is known
  std::string known_;    // the start of the window's text, which is accounted for
  std::string pending_;  // decoded, and not yet taken
};

}  // namespace foretree::native
