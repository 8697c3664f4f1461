// What only a C caller can get wrong, and what the header lets threads do: misuse BUNDLE FOLDER
#include <foretree.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#define EXPECT(holds) \
  ((holds) || (fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #holds, foretree_last_error()), exit(1), 0))
#define FAILS(call, status, cause) EXPECT((call) == (status) && strstr(foretree_last_error(), cause))
#define INVALID(call, cause) FAILS(call, FORETREE_INVALID_ARGUMENT, cause)

template <class T>
T sized() {
  T value{};
  return value.size = sizeof value, value;
}

const char* bundle;
const foretree_prompt kPrompt = {sizeof kPrompt, "the cat sat on the mat, and the cat sat", nullptr, 0, nullptr, 0, 0};

foretree_model* loaded() {
  const foretree_load_options options = {sizeof options, 2, 0, 0};
  foretree_model* model;
  EXPECT(foretree_load(bundle, &options, &model) == FORETREE_OK);
  return model;
}

foretree_options usual(foretree_model* model) {
  auto options = sized<foretree_options>();
  EXPECT(foretree_default_options(model, &options) == FORETREE_OK);
  options.max_tokens = 12, options.ignore_eos = 1, options.seed = 1, options.temperature = 0.5;
  return options;
}

std::vector<int32_t> written(foretree_model* model) {
  const foretree_options options = usual(model);
  auto result = sized<foretree_result>();
  EXPECT(foretree_generate(model, &kPrompt, &options, &result) == FORETREE_OK && result.count == 12);
  return {result.tokens, result.tokens + result.count};
}

void nulls(foretree_model* model, const std::string& file) {
  foretree_model* other = model;
  auto info = sized<foretree_info>();
  auto options = usual(model);
  const int32_t* ids;
  const char* bytes;
  size_t count;
  INVALID(foretree_load(nullptr, nullptr, &other), "bundle is null"), EXPECT(!other);
  INVALID(foretree_load("", nullptr, &other), "bundle is empty");
  INVALID(foretree_load(bundle, nullptr, nullptr), "model is null");
  INVALID(foretree_get_info(nullptr, &info), "model"), INVALID(foretree_get_info(model, nullptr), "info");
  INVALID(foretree_tokenize(nullptr, &kPrompt, &ids, &count), "model");
  INVALID(foretree_tokenize(model, nullptr, &ids, &count), "prompt");
  INVALID(foretree_tokenize(model, &kPrompt, nullptr, &count), "tokens");
  INVALID(foretree_tokenize(model, &kPrompt, &ids, nullptr), "count");
  INVALID(foretree_token_bytes(nullptr, 0, &bytes, &count), "model");
  INVALID(foretree_token_bytes(model, 0, nullptr, &count), "bytes"),
      INVALID(foretree_token_bytes(model, 0, &bytes, nullptr), "length");
  for (const int32_t token : {-1, 300, INT32_MIN})
    INVALID(foretree_token_bytes(model, token, &bytes, &count), "has 300");
  INVALID(foretree_default_options(nullptr, &options), "model"),
      INVALID(foretree_default_options(model, nullptr), "options");
  INVALID(foretree_generate(nullptr, &kPrompt, nullptr, nullptr), "model");
  INVALID(foretree_generate(model, nullptr, nullptr, nullptr), "prompt");
  INVALID(foretree_save_prefix(nullptr, &kPrompt, file.c_str()), "model");
  INVALID(foretree_save_prefix(model, nullptr, file.c_str()), "prompt"),
      INVALID(foretree_save_prefix(model, &kPrompt, nullptr), "path");
  INVALID(foretree_load_prefix(nullptr, file.c_str()), "model"), INVALID(foretree_load_prefix(model, nullptr), "path");
  INVALID(foretree_reset(nullptr), "model");
  foretree_cancel(nullptr), foretree_free(nullptr);
  const size_t size = sizeof(foretree_load_options);
  for (const foretree_load_options bad : {foretree_load_options{0, 0, 0, 0},
                                          {size, -1, 0, 0},
                                          {size, INT32_MAX, 0, 0},
                                          {size, 0, -1, 0},
                                          {size, 0, 301, 0},
                                          {size, 0, 0, 2}}) {
    INVALID(foretree_load(bundle, &bad, &other), "must");
  }
}

void ranges(foretree_model* model) {
  const int32_t wild[] = {5, 300}, twice[] = {5, 5};
  const float biases[] = {1, NAN}, fine[] = {1, 1};
  const char* stops[] = {"", nullptr, "\xC3"};
  foretree_message chat[] = {{sizeof chat[0], "user", "a"},
                             {0, "user", "b"},
                             {sizeof chat[0], nullptr, "c"},
                             {sizeof chat[0], "user", "\xED\xA0\x80"}};
#define WITH(changes, cause)                                              \
  {                                                                       \
    foretree_options options = usual(model);                              \
    foretree_prompt prompt = kPrompt;                                     \
    auto result = sized<foretree_result>();                               \
    changes;                                                              \
    INVALID(foretree_generate(model, &prompt, &options, &result), cause); \
  }
  for (const double bad : {double(NAN), double(INFINITY), -3.0, 1001.0}) {
    WITH(options.temperature = bad, "temperature")
    WITH(options.top_p = bad, "top_p") WITH(options.min_p = bad, "min_p");
    WITH(options.repetition_penalty = bad, "repetition") WITH(options.frequency_penalty = bad, "frequency");
    WITH(options.presence_penalty = bad, "presence");
  }
  for (const size_t bad : {size_t(0), size_t(8), SIZE_MAX}) {
    WITH(options.size = bad, "size of options")
    WITH(prompt.size = bad, "size of prompt") WITH(result.size = bad, "size of result");
  }
  WITH(options.max_tokens = INT64_MIN, "max_tokens") WITH(options.top_k = -2, "top_k") WITH(options.plain = 2, "plain");
  WITH(options.stop_count = 1, "stops is null")
  WITH(options.bias_count = 1, "is null") WITH(options.stop_token_count = 1, "is null");
  WITH((options.stops = stops, options.stop_count = SIZE_MAX), "too many");
  for (const char*& stop : stops) WITH((options.stops = &stop, options.stop_count = 1), "a stop string is");
  WITH((options.stop_tokens = wild, options.stop_token_count = 2), "token 300");
  WITH((options.bias_tokens = wild, options.biases = fine, options.bias_count = 2), "token 300");
  WITH((options.bias_tokens = twice, options.biases = fine, options.bias_count = 2), "twice");
  WITH((options.bias_tokens = wild, options.biases = biases + 1, options.bias_count = 1), "a bias");
  WITH(prompt.text = nullptr, "exactly one") WITH(prompt.tokens = twice, "exactly one") WITH(prompt.text = "", "empty");
  WITH(prompt.text = "a\xFF", "UTF-8") WITH(prompt.thinking = 1, "thinking");
  WITH((prompt.text = nullptr, prompt.token_count = 1), "tokens is null");
  WITH((prompt.text = nullptr, prompt.tokens = wild, prompt.token_count = 2), "token 300");
  WITH((prompt.text = nullptr, prompt.message_count = 1), "a message is null");
  WITH((prompt.text = nullptr, prompt.messages = chat), "message_count");
  WITH((prompt.text = nullptr, prompt.messages = chat, prompt.message_count = 2), "every message");
  WITH((prompt.text = nullptr, prompt.messages = chat + 2, prompt.message_count = 1), "a role is null");
  WITH((prompt.text = nullptr, prompt.messages = chat + 3, prompt.message_count = 1), "UTF-8");

  foretree_options options = usual(model);
  options.top_k = options.max_tokens = INT64_MAX,
  options.stream = [](void*, const char*, size_t, const int32_t*, size_t) { return false; };
  EXPECT(foretree_generate(model, &kPrompt, &options, nullptr) == FORETREE_OK);
  options.stream = [](void*, const char*, size_t, const int32_t*, size_t) -> bool { throw 1; };
  FAILS(foretree_generate(model, &kPrompt, &options, nullptr), FORETREE_FAILED, "callback");
}

// As a later header would declare them.
void larger_structs(foretree_model* model) {
  struct : foretree_options {
    int64_t added = 7;
  } options;
  options.size = sizeof options;
  EXPECT(foretree_default_options(model, &options) == FORETREE_OK && options.size == sizeof options && !options.added);
  options.max_tokens = 1;
  EXPECT(foretree_generate(model, &kPrompt, &options, nullptr) == FORETREE_OK);
  options.added = 1;
  FAILS(foretree_generate(model, &kPrompt, &options, nullptr), FORETREE_UNSUPPORTED, "later release");
}

void threads(foretree_model* model, const std::vector<int32_t>& expected) {
  std::thread beside([&] {
    foretree_model* own = loaded();
    EXPECT(written(own) == expected);
    foretree_free(own);
  });
  struct Shared {
    foretree_model* model;
    std::atomic<int> stage{0};
  } shared{model};
  std::thread intruder([&] {
    while (shared.stage < 1) std::this_thread::yield();
    FAILS(foretree_generate(model, &kPrompt, nullptr, nullptr), FORETREE_BUSY, "in use");
    foretree_cancel(model);
    shared.stage = 2;
  });
  std::thread reader([&] {
    auto info = sized<foretree_info>();
    const int32_t* ids;
    for (size_t count; shared.stage < 3; std::this_thread::yield()) {
      EXPECT(!foretree_tokenize(model, &kPrompt, &ids, &count) && !foretree_get_info(model, &info) && count &&
             ids[0] >= 0);
    }
    EXPECT(!*foretree_last_error());  // those of other threads are not its own
  });
  foretree_options options = usual(model);
  options.user = &shared;
  options.stream = [](void* user, const char*, size_t, const int32_t*, size_t) {
    Shared& own = *static_cast<Shared*>(user);
    FAILS(foretree_reset(own.model), FORETREE_BUSY, "in use");
    if (!own.stage) own.stage = 1;
    while (own.stage < 2) std::this_thread::yield();
    return true;
  };
  auto result = sized<foretree_result>();
  EXPECT(!foretree_generate(model, &kPrompt, &options, &result) && !strcmp(result.finish_reason, "cancelled") &&
         result.count == 1);
  foretree_cancel(model);  // with nothing running, it must not end the next one
  std::thread([&] { EXPECT(written(model) == expected); }).join();
  shared.stage = 3;
  beside.join(), intruder.join(), reader.join();
}

int main(int, char** arguments) {
  bundle = arguments[1];
  foretree_model* model = loaded();
  const std::vector<int32_t> expected = written(model);
  nulls(model, std::string(arguments[2]) + "/prefix"), ranges(model), larger_structs(model), threads(model, expected);
  foretree_free(model);
  puts("survived");
}
