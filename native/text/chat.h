// A chat template, as the text between one role and the next. export/text_tables/chat.py finds those.
#pragma once
#include <iomanip>
#include <map>
#include <sstream>

#include "text/steps.h"

namespace foretree::native {

struct Message {
  std::string role, content;
};

struct Rendering {
  std::string text;
  std::vector<bool> is_content;  // for each byte
};

class Chat {
 public:
  explicit Chat(const Json& table) : system_last_(table.at("system_last")) {
    for (const auto& [roles, given] : table.at("turns").items()) {
      Turn turn{given.at("text"), Steps(given.at("steps")), {}};
      for (const Json& refusal : given.at("refused")) turn.refused.emplace_back(Pattern(refusal.at(0)), refusal.at(1));
      turns_.emplace(roles, std::move(turn));
    }
  }

  Rendering render(std::vector<Message> messages) const {
    for (Message& message : messages) {
      if (message.role == "developer") message.role = "system";
      if (message.role != "system" && message.role != "user" && message.role != "assistant") {
        refuse("the role '" + message.role.substr(0, 40) + "'");
      }
    }
    if (system_last_ && messages.size() > 1 && messages[0].role == "system") {
      std::rotate(messages.begin(), messages.begin() + 1, messages.end() - 1);
    }
    messages.push_back({"end", ""});
    Rendering rendering;
    std::string previous = "start";
    for (const auto& [role, content] : messages) {
      const auto found = turns_.find(previous + " " + role);
      if (found == turns_.end()) refuse("'" + role + "' after '" + previous + "' in this model's chats");
      for (const auto& [pattern, name] : found->second.refused) {
        if (pattern.occurs_in(content))
          refuse("a message of the " + role + " that " + name + ", in this model's chats");
      }
      rendering.is_content.resize((rendering.text += dated(found->second.text)).size(), false);
      rendering.is_content.resize((rendering.text += found->second.steps.changed(content)).size(), true);
      if (rendering.text.size() > kMaxTextBytes) break;
      previous = role;
    }
    return rendering;
  }

 private:
  struct Turn {
    std::string text;  // before the content, as a format for strftime
    Steps steps;       // on the content
    std::vector<std::pair<Pattern, std::string>> refused;
  };

  [[noreturn]] static void refuse(const std::string& what) {
    throw Error(FORETREE_UNSUPPORTED, "the native runtime does not take " + what);
  }

  static std::string dated(const std::string& format) {
    const std::time_t time = std::time(nullptr);
    std::tm local;
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << std::put_time(localtime_r(&time, &local), format.c_str());
    return text.str();
  }

  bool system_last_;                   // a leading system message goes in front of the last message
  std::map<std::string, Turn> turns_;  // by two roles, or "start" or "end", with a space between
};

}  // namespace foretree::native
