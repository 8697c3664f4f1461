// foretree-run: continues a text, or answers one question. It uses only the C interface.
#include <getopt.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "foretree.h"

namespace {

constexpr const char* kUsage = R"(usage: foretree-run BUNDLE PROMPT [options]

Continues PROMPT, or answers it. With - as PROMPT, it reads standard input.

  --chat                answer the prompt, through the model's chat template
  --system TEXT         a system message; implies --chat
  --thinking on|off     for a chat template that has that setting; implies --chat
  --max-tokens N        by default, as many as fit
  --temperature T       0 is greedy. By default, these sampling options are the bundle's
  --seed S, --top-k K, --top-p P, --min-p P
  --repetition-penalty X, --frequency-penalty X, --presence-penalty X
  --stop TEXT           end before this text; may be repeated
  --ignore-eos          go on past the model's end tokens
  --drafter auto|off    off changes only the speed
  --prefix FILE         start from a saved prefix
  --save-prefix FILE    keep the prompt's cache, for --prefix
  --threads N           by default, one for each physical core
  --context N           by default, the bundle's
  --map-weights         map the weights instead of reading them
  --stats               print the speed to standard error
  --version, --help
)";

struct Failure {
  int status;
  std::string message;
};
enum { kFailed = 1, kMisused = 2, kInterrupted = 130 };

void check(foretree_status status) {
  if (status != FORETREE_OK) throw Failure{kFailed, foretree_last_error()};
}

class Arguments {
 public:
  Arguments(int count, char** words) {
    std::vector<option> known;
    for (const char* name : {"chat", "ignore-eos", "map-weights", "stats", "version", "help"})
      known.push_back({name, no_argument, nullptr, 0});
    for (const char* name :
         {"system", "thinking", "max-tokens", "temperature", "seed", "top-k", "top-p", "min-p", "repetition-penalty",
          "frequency-penalty", "presence-penalty", "stop", "drafter", "prefix", "save-prefix", "threads", "context"}) {
      known.push_back({name, required_argument, nullptr, 0});
    }
    for (size_t at = 0; at < known.size(); ++at) known[at].val = 256 + at;  // or an ambiguous abbreviation would pass
    known.push_back({});
    for (int found; (found = getopt_long(count, words, "h", known.data(), nullptr)) != -1;) {
      if (found == '?') throw Failure{kMisused, "see --help; a prompt that begins with - goes after --"};
      given[found == 'h' ? "help" : known[found - 256].name].push_back(optarg ? optarg : "");
    }
    positional.assign(words + optind, words + count);
  }

  const char* operator[](const std::string& name) const { return given.count(name) ? given.at(name).back() : nullptr; }

  template <class T>
  void read(const std::string& name, T& value) const {
    if (!given.count(name)) return;
    std::istringstream text((*this)[name]);
    if (text >> value && text.eof()) return;
    throw Failure{kMisused, "--" + name + " must be a " + (std::is_integral_v<T> ? "whole " : "") +
                                "number in its range, not '" + text.str() + "'"};
  }

  // 1 for the first, 2 for the second, and 0 for neither.
  int choice(const std::string& name, const std::string& first, const std::string& second) const {
    const char* value = (*this)[name];
    if (value && value != first && value != second)
      throw Failure{kMisused, "--" + name + " must be " + first + " or " + second};
    return !value ? 0 : value == first ? 1 : 2;
  }

  std::map<std::string, std::vector<const char*>> given;
  std::vector<const char*> positional;
};

// As a file is saved: without its byte order mark, and with plain line ends.
std::string read_input() {
  std::string text;
  for (int byte, last = 0; (byte = getchar()) != EOF; last = byte) {
    if (!byte) throw Failure{kFailed, "standard input holds a zero byte: it must be text in UTF-8"};
    if (text.size() > 16 << 20) throw Failure{kFailed, "the prompt is over the limit of 16 MiB"};
    if (byte != '\n' || last != '\r') text += byte == '\r' ? '\n' : char(byte);
  }
  if (ferror(stdin)) throw Failure{kFailed, std::string("cannot read standard input: ") + strerror(errno)};
  return text.substr(text.rfind("\uFEFF", 0) ? 0 : 3);
}

void read_options(const Arguments& arguments, foretree_options& options) {
  arguments.read("max-tokens", options.max_tokens), arguments.read("seed", options.seed);
  arguments.read("temperature", options.temperature), arguments.read("top-k", options.top_k);
  arguments.read("top-p", options.top_p), arguments.read("min-p", options.min_p);
  arguments.read("repetition-penalty", options.repetition_penalty);
  arguments.read("frequency-penalty", options.frequency_penalty),
      arguments.read("presence-penalty", options.presence_penalty);
  if (arguments["max-tokens"] && options.max_tokens < 0) throw Failure{kMisused, "--max-tokens must not be negative"};
  options.plain = arguments.choice("drafter", "auto", "off") == 2, options.ignore_eos = bool(arguments["ignore-eos"]);
  if (arguments["stop"])
    options.stops = arguments.given.at("stop").data(), options.stop_count = arguments.given.at("stop").size();
}

std::atomic<foretree_model*> running;

int run(const Arguments& arguments) {
  if (arguments["help"]) return std::cout << kUsage, 0;
  if (arguments["version"]) return std::cout << "foretree-run " << foretree_version() << "\n", 0;
  if (arguments.positional.size() != 2) throw Failure{kMisused, "give a bundle and one prompt; see --help"};
  foretree_options options{};
  read_options(arguments, options);  // a slip is reported before the model loads
  foretree_load_options loading = {sizeof loading, 0, 0, bool(arguments["map-weights"])};
  arguments.read("threads", loading.threads), arguments.read("context", loading.context);
  const std::string text = strcmp(arguments.positional[1], "-") ? arguments.positional[1] : read_input();
  if (text.empty()) throw Failure{kFailed, "the prompt is empty"};
  std::vector<foretree_message> messages;
  if (arguments["system"]) messages.push_back({sizeof messages[0], "system", arguments["system"]});
  messages.push_back({sizeof messages[0], "user", text.c_str()});
  foretree_prompt prompt = {
      sizeof prompt, nullptr, messages.data(), messages.size(), nullptr, 0, arguments.choice("thinking", "on", "off")};
  if (!arguments["chat"] && !arguments["system"] && !prompt.thinking)
    prompt = {sizeof prompt, text.c_str(), nullptr, 0, nullptr, 0, 0};

  foretree_model* model;
  check(foretree_load(arguments.positional[0], &loading, &model));
  const std::unique_ptr<foretree_model, void (*)(foretree_model*)> owner(model, foretree_free);
  foretree_info info{};
  foretree_result result{};
  info.size = sizeof info, options.size = sizeof options, result.size = sizeof result;
  check(foretree_get_info(model, &info));
  std::istringstream notes(info.notes ? info.notes : "");
  for (std::string note; std::getline(notes, note);) std::cerr << "foretree-run: note: " << note << "\n";
  if (info.lossy) std::cerr << "foretree-run: note: this bundle is lossy: " << info.lossy << "\n";
  check(foretree_default_options(model, &options));
  read_options(arguments, options);
  if (arguments["prefix"]) check(foretree_load_prefix(model, arguments["prefix"]));
  if (arguments["save-prefix"]) check(foretree_save_prefix(model, &prompt, arguments["save-prefix"]));

  options.stream = [](void*, const char* part, size_t length, const int32_t*, size_t) {
    return fwrite(part, 1, length, stdout) == length && !fflush(stdout);
  };
  running = model;
  signal(SIGINT, [](int) { foretree_cancel(running), signal(SIGINT, SIG_DFL); });
  const foretree_status status = foretree_generate(model, &prompt, &options, &result);
  running = nullptr;
  check(status);
  if (putchar('\n') == EOF || fflush(stdout) || ferror(stdout))
    throw Failure{kFailed, std::string("cannot write the output: ") + strerror(errno)};
  if (arguments["stats"]) {
    const double later = result.count - 1.0, seconds = result.seconds - result.first_token_seconds;
    fprintf(stderr, "%d prompt tokens in %.2f s; %zu tokens", result.prompt_tokens, result.first_token_seconds,
            result.count);
    if (result.rounds > 1)
      fprintf(stderr, " at %.1f a second, %.2f a round", later / seconds, later / (result.rounds - 1));
    fputs("\n", stderr);
  }
  return strcmp(result.finish_reason, "cancelled") ? 0 : kInterrupted;
}

}  // namespace

int main(int count, char** words) try {
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
  return run(Arguments(count, words));
} catch (const Failure& failure) {
  std::cerr << "foretree-run: error: " << failure.message << "\n";
  return failure.status;
} catch (const std::exception& error) {
  std::cerr << "foretree-run: error: " << error.what() << "\n";
  return kFailed;
}
