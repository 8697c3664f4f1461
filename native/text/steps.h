// Steps that change or cut a text. export/text_tables/steps.py writes them, and defines what they do.
#pragma once
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/unicode.h"

namespace foretree::native {

constexpr size_t kMaxTextBytes = 16 << 20;

using Words = std::vector<std::string>;

class Pattern {
 public:
  explicit Pattern(const std::string& source) {
    int error;
    size_t offset;
    code_.reset(pcre2_compile(PCRE2_SPTR(source.data()), source.size(), PCRE2_UTF | PCRE2_NEVER_BACKSLASH_C, &error,
                              &offset, nullptr),
                pcre2_code_free);
    if (!code_) throw Damage("a pattern of its text tables does not compile: " + explained(error));
  }

  // Of valid UTF-8: each match that is not empty, with the text since the last. Returns the text after them.
  template <class Visit>
  std::string_view each_match(std::string_view text, Visit visit) const {
    const auto found = new_match();
    size_t done = 0;
    while (search(text, done, PCRE2_NOTEMPTY, found.get())) {
      const size_t* bounds = pcre2_get_ovector_pointer(found.get());
      require_sound(done <= bounds[0] && bounds[0] < bounds[1], "a pattern of its text tables does not advance");
      visit(text.substr(done, bounds[0] - done), text.substr(bounds[0], bounds[1] - bounds[0]));
      done = bounds[1];
    }
    return text.substr(done);
  }

  bool occurs_in(const std::string& text) const { return search(text, 0, 0, new_match().get()); }

 private:
  static std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> new_match() {
    pcre2_match_data* found = pcre2_match_data_create(1, nullptr);
    if (!found) throw std::bad_alloc();
    return {found, pcre2_match_data_free};
  }
  static std::string explained(int error) {
    PCRE2_UCHAR message[256] = "";
    pcre2_get_error_message(error, message, sizeof message);
    return reinterpret_cast<char*>(message);
  }
  bool search(std::string_view text, size_t start, uint32_t options, pcre2_match_data* found) const {
    const int outcome = pcre2_match(code_.get(), PCRE2_SPTR(text.data()), text.size(), start,
                                    options | PCRE2_NO_UTF_CHECK, found, nullptr);
    if (outcome < PCRE2_ERROR_NOMATCH) throw Error(FORETREE_TOO_LONG, "cannot cut the prompt: " + explained(outcome));
    return outcome >= 0;
  }

  std::shared_ptr<pcre2_code> code_;
};

class Steps {
 public:
  explicit Steps(const Json& list) {
    static const std::string names[] = {"replace", "prepend", "split", "keep", "NFC", "NFKC"};
    for (const Json& step : list) {
      const size_t action = std::find(std::begin(names), std::end(names), step.at(0).get<std::string>()) - names;
      require_sound(action < std::size(names), "its text tables have an unknown step");
      steps_.push_back({Action(action), Pattern(step.at(1)), step.at(2), step.at(3)});
    }
  }

  // `is_start` if nothing in the prompt comes before the text.
  Words words_of(std::string_view text, bool is_start = true) const {
    Words words;
    if (!text.empty()) words.emplace_back(text);
    for (const Step& step : steps_) {
      Words changed;
      size_t bytes = 0;
      const auto add = [&](std::string_view part, bool is_new_word) {
        if ((bytes += part.size()) > 4 * kMaxTextBytes) throw Error(FORETREE_TOO_LONG, "the prompt is too long");
        if (changed.empty() || (is_new_word && !changed.back().empty())) changed.emplace_back();
        changed.back() += part;
      };
      for (const std::string& word : words) {
        add("", true);
        const bool is_skipped = step.first_only && !(is_start && &word == words.data());
        is_skipped ? add(word, true) : apply(step, word, add);
      }
      if (!changed.empty() && changed.back().empty()) changed.pop_back();
      words = std::move(changed);
    }
    return words;
  }

  std::string changed(std::string_view text) const {
    std::string joined;
    for (const std::string& word : words_of(text)) joined += word;
    return joined;
  }

 private:
  enum Action { kReplace, kPrepend, kSplit, kKeep, kNfc, kNfkc };
  struct Step {
    Action action;
    Pattern pattern;
    std::string text;
    bool first_only;
  };

  template <class Add>
  static void apply(const Step& step, const std::string& word, Add add) {
    const bool cuts = step.action == kSplit || step.action == kKeep;
    const std::string_view rest = step.pattern.each_match(word, [&](std::string_view between, std::string_view match) {
      if (step.action != kKeep) add(between, cuts);
      if (step.action == kReplace || step.action == kPrepend) add(step.text, false);
      if (step.action == kPrepend || cuts) add(match, cuts);
      if (step.action == kNfc || step.action == kNfkc) add(composed(match, step.action == kNfkc), false);
    });
    if (step.action != kKeep) add(rest, cuts);
  }

  std::vector<Step> steps_;
};

}  // namespace foretree::native
