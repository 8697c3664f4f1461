// Makes one call of the C interface for each line of JSON, and answers with another. A crash ends only this process.
#include <foretree.h>

#include <cmath>
#include <deque>
#include <iostream>
#include <nlohmann/json.hpp>

using Json = nlohmann::json;
using Tokens = std::vector<int32_t>;

foretree_model* model;

void check(foretree_status status) {
  if (status != FORETREE_OK) throw status;
}

Json text_or_null(const char* text) { return text ? Json(text) : Json(); }

struct Prompt : foretree_prompt {
  explicit Prompt(const Json& call) : foretree_prompt() {
    const Json& given = call.at("prompt");
    size = sizeof(foretree_prompt), thinking = call.value("thinking", 0);
    if (given.is_string()) {
      text = given.get_ref<const std::string&>().c_str();
    } else if (given.at(0).is_number()) {
      ids = given.get<Tokens>(), tokens = ids.data(), token_count = ids.size();
    } else {
      for (const Json& own : given) {
        turns.push_back({sizeof(foretree_message), own.at("role").get_ref<const std::string&>().c_str(),
                         own.at("content").get_ref<const std::string&>().c_str()});
      }
      messages = turns.data(), message_count = turns.size();
    }
  }
  Tokens ids;
  std::vector<foretree_message> turns;
};

Json load(const Json& call) {
  foretree_free(model);
  const foretree_load_options options = {sizeof options, call.value("threads", 2), call.value("context", 0),
                                         call.value("map_weights", 0)};
  check(foretree_load(call.at("bundle").get<std::string>().c_str(), &options, &model));
  foretree_info info{};
  info.size = sizeof info;
  check(foretree_get_info(model, &info));
  return {{"drafter", text_or_null(info.drafter)},
          {"notes", text_or_null(info.notes)},
          {"lossy", text_or_null(info.lossy)},
          {"vocabulary", info.vocabulary},
          {"context", info.context},
          {"chats", info.chats},
          {"weight_bytes", info.weight_bytes},
          {"cache_bytes", info.cache_bytes},
          {"quant", info.quant},
          {"instruction_set", info.instruction_set}};
}

struct Watcher {
  const Json& call;
  Json chunks = Json::array();
  size_t asked = 0;
};

// client.py's `masking` has the same rule.
bool mask(void* user, const int32_t* output, size_t count, bool* allowed, size_t vocabulary) {
  Watcher& watcher = *static_cast<Watcher*>(user);
  const size_t period = watcher.call.at("mask");
  for (size_t token = 0; token < vocabulary; ++token)
    allowed[token] = (token + count + (count ? output[count - 1] : 0)) % period;
  return watcher.asked++ < watcher.call.value("mask_ends_at", SIZE_MAX);
}

Json generate(const Json& call) {
  foretree_options options{};
  options.size = sizeof options;
  check(foretree_default_options(model, &options));
#define TAKE(name) options.name = call.value(#name, options.name)
  TAKE(max_tokens), TAKE(seed), TAKE(temperature), TAKE(top_k), TAKE(top_p), TAKE(min_p);
  TAKE(repetition_penalty), TAKE(frequency_penalty), TAKE(presence_penalty);
  options.ignore_eos = call.value("ignore_eos", false), options.plain = call.value("drafter", "auto") == "off";
  const auto stop_texts = call.value("stop", std::vector<std::string>());
  const Json logit_bias = call.value("logit_bias", Json::object());
  Tokens ends = call.value("stop_token_ids", Tokens()), biased;
  std::vector<const char*> stops;
  std::vector<float> biases;
  for (const std::string& stop : stop_texts) stops.push_back(stop.c_str());
  for (const auto& [token, bias] : logit_bias.items())
    biased.push_back(std::stoi(token)), biases.push_back(bias.is_null() ? -INFINITY : bias.get<float>());
  options.stops = stops.data(), options.stop_count = stops.size(), options.stop_tokens = ends.data(),
  options.stop_token_count = ends.size();
  options.bias_tokens = biased.data(), options.biases = biases.data(), options.bias_count = biases.size();
  Watcher watcher{call};
  options.user = &watcher, options.mask = call.contains("mask") ? mask : nullptr;
  options.stream = [](void* user, const char* text, size_t length, const int32_t* tokens, size_t count) {
    Watcher& own = *static_cast<Watcher*>(user);
    own.chunks.push_back({std::string(text, length), Tokens(tokens, tokens + count)});
    return own.chunks.size() < own.call.value("cancel_at", SIZE_MAX);
  };
  const Prompt prompt(call);
  foretree_result result{};
  result.size = sizeof result;
  check(foretree_generate(model, &prompt, &options, &result));
  return {{"text", std::string(result.text, result.length)},
          {"tokens", Tokens(result.tokens, result.tokens + result.count)},
          {"finish_reason", result.finish_reason},
          {"lossy", text_or_null(result.lossy)},
          {"chunks", watcher.chunks},
          {"masked", watcher.asked},
          {"prompt_tokens", result.prompt_tokens},
          {"reused_tokens", result.reused_tokens},
          {"rounds", result.rounds},
          {"drafted", result.drafted}};
}

Json answer(const Json& call) {
  const std::string name = call.at("call"), path = call.value("path", "");
  if (name == "load") return load(call);
  if (name == "generate") return generate(call);
  if (name == "reset") return check(foretree_reset(model)), Json();
  if (name == "load_prefix") return check(foretree_load_prefix(model, path.c_str())), Json();
  size_t count;
  if (const char* bytes; name == "token_bytes") {
    check(foretree_token_bytes(model, call.at("token"), &bytes, &count));
    return std::vector<uint8_t>(bytes, bytes + count);
  }
  const Prompt prompt(call);
  if (name == "save_prefix") return check(foretree_save_prefix(model, &prompt, path.c_str())), Json();
  const int32_t* ids;
  check(foretree_tokenize(model, &prompt, &ids, &count));
  return Tokens(ids, ids + count);
}

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      const Json value = answer(Json::parse(line));
      std::cout << Json{{"value", value}} << std::endl;
    } catch (foretree_status status) {
      std::cout << Json{{"status", status}, {"error", foretree_last_error()}}.dump(-1, ' ', false,
                                                                                   Json::error_handler_t::replace)
                << std::endl;
    }
  }
  foretree_free(model);
}
