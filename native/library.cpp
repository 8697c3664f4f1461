// The C interface: it checks what a caller hands over, and turns every exception into a status.
#include <cstring>
#include <random>

#include "model.h"

using namespace foretree::native;

struct foretree_model : Model {
  foretree_model(const std::string& folder, const foretree_load_options& options)
      : Model(folder, options),
        architecture(spec.json.at("architecture")),
        quant(bundle.manifest.at("quant")),
        lossy(field(bundle.manifest, "lossy").is_null() ? "" : bundle.manifest["lossy"]),
        weight_bytes(engine.weight_bytes),
        cache_bytes(engine.cache_bytes) {
    const Json given = bundle.manifest.at("text").value("defaults", Json::object());
    defaults.max_tokens = -1;
    defaults.top_k = std::clamp(given.value("top_k", 0.0), 0.0, 1e9);
    defaults.temperature = given.value("temperature", 0.0);
    defaults.top_p = given.value("top_p", 1.0), defaults.min_p = given.value("min_p", 0.0);
    defaults.repetition_penalty = given.value("repetition_penalty", 1.0);
  }

  const std::string architecture, quant, lossy;
  const size_t weight_bytes, cache_bytes;
  foretree_options defaults{};
  std::atomic<bool> busy = false;
};

namespace {

thread_local char last_error[2048];  // so that no memory is needed to report a lack of it

foretree_status fail(foretree_status status, const char* message) {
  size_t size = std::min(std::strlen(message), sizeof last_error - 1);
  while (size && continues_character(message[size])) --size;
  std::memcpy(last_error, message, size), last_error[size] = 0;
  return status;
}

template <class Work>
foretree_status guarded(Work work) try {
  return work(), FORETREE_OK;
} catch (const Error& error) {
  return fail(error.status, error.what());
} catch (const std::bad_alloc&) {
  return fail(FORETREE_NO_MEMORY, "there is not enough memory");
} catch (const std::exception& error) {
  return fail(FORETREE_FAILED, error.what());
} catch (...) {
  return fail(FORETREE_FAILED, "a callback threw an exception");
}

template <class T>
T& required(T* pointer, const std::string& name) {
  require_argument(pointer, name + " is null");
  return *pointer;
}

// No field has been added yet, so no release has a smaller struct than this one.
template <class T>
size_t size_of(const T* given, const std::string& name) {
  const size_t size = required(given, name).size;
  require_argument(size >= sizeof(T) && size <= 4096, "the field size of " + name + " must be the struct's sizeof");
  return size;
}

// A caller that was built against a later header may not use what this release lacks.
template <class T>
const T& input(const T* given, const std::string& name) {
  const char* bytes = reinterpret_cast<const char*>(given);
  const size_t size = size_of(given, name);
  if (std::all_of(bytes + sizeof(T), bytes + size, std::logical_not())) return *given;
  throw Error(FORETREE_UNSUPPORTED, name + " sets a field that needs a later release of Foretree");
}

template <class T>
void output(T* given, const std::string& name, T value) {
  value.size = size_of(given, name);
  std::memset(given, 0, value.size), *given = value;
}

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

template <class Work>
foretree_status in_turn(foretree_model* model, Work work) {
  return guarded([&] {
    if (required(model, "model").busy.exchange(true)) throw Error(FORETREE_BUSY, "the model is in use by another call");
    const Owned<void> turn(nullptr, [model](void*) { model->busy = false; });
    blaming("the bundle " + model->bundle.folder, work);
  });
}

// For work that changes the caches.
template <class Work>
void forgetting_on_failure(Model& model, Work work) try {
  work();
} catch (...) {
  model.forget_text();
  throw;
}

std::vector<Message> messages_of(const foretree_prompt& prompt) {
  require_argument(prompt.message_count && prompt.message_count <= 1 << 20, "message_count must be from 1 to 1048576");
  const size_t stride = size_of(prompt.messages, "a message");
  require_argument(stride % alignof(foretree_message) == 0, "the field size of a message must be the struct's sizeof");
  std::vector<Message> messages;
  for (size_t at = 0; at < prompt.message_count; ++at) {
    const char* place = reinterpret_cast<const char*>(prompt.messages) + at * stride;
    const auto* given = reinterpret_cast<const foretree_message*>(place);
    require_argument(given->size == stride, "the field size must be set in every message");
    messages.push_back(
        {checked_text(input(given, "a message").role, "a role"), checked_text(given->content, "a content")});
  }
  return messages;
}

// It may give up on a text of more than `most` ids.
Tokens ids_of(const Model& model, const foretree_prompt* given, size_t most) {
  const foretree_prompt& prompt = input(given, "prompt");
  const bool has_messages = prompt.messages || prompt.message_count, has_tokens = prompt.tokens || prompt.token_count;
  require_argument(bool(prompt.text) + has_messages + has_tokens == 1,
                   "a prompt has exactly one of text, messages and tokens");
  require_argument(prompt.thinking >= 0 && prompt.thinking <= 2 * has_messages,
                   "thinking must be 0; or, with messages, 1 or 2");
  constexpr const char* kThinking[] = {"default", "on", "off"};
  Tokens ids = has_tokens     ? copy_of(prompt.tokens, prompt.token_count, "tokens")
               : has_messages ? model.tokenizer.encode(messages_of(prompt), kThinking[prompt.thinking], most)
                              : model.tokenizer.encode(prompt.text, most);
  return checked_tokens(std::move(ids), model.spec.vocabulary, "the prompt");
}

Tokens fitting_ids_of(const Model& model, const foretree_prompt* prompt) {
  Tokens ids = ids_of(model, prompt, model.cache.context);
  require_argument(!ids.empty(), "the prompt is empty");
  model.require_fit(ids.size(), "the prompt");
  return ids;
}

foretree_options defaults_of(const foretree_model& model) {
  foretree_options options = model.defaults;
  std::random_device device;
  options.seed = uint64_t(device()) << 32 | device();
  return options;
}

std::string path_of(const char* path, const std::string& name) {
  require_argument(required(path, name), name + " is empty");
  return path;
}

}  // namespace

const char* foretree_version(void) { return FORETREE_VERSION; }

const char* foretree_last_error(void) { return last_error; }

foretree_status foretree_load(const char* bundle, const foretree_load_options* given, foretree_model** model) {
  return guarded([&] {
    required(model, "model") = nullptr;
    const foretree_load_options options = given ? input(given, "options") : foretree_load_options{};
    require_argument(options.threads >= 0 && options.threads <= 1024, "threads must be from 0 to 1024");
    require_argument(options.context >= 0, "context must not be negative");
    require_argument(options.map_weights == 0 || options.map_weights == 1, "map_weights must be 0 or 1");
    const std::string folder = path_of(bundle, "bundle");
    *model = blaming("the bundle " + folder, [&] { return new foretree_model(folder, options); });
  });
}

void foretree_free(foretree_model* model) { delete model; }

foretree_status foretree_get_info(const foretree_model* model, foretree_info* info) {
  return guarded([&] {
    const foretree_model& own = required(model, "model");
    output(
        info, "info",
        {0, own.spec.source.c_str(), own.architecture.c_str(), own.quant.c_str(), foretree::chosen_kernels()->name,
         own.neural ? own.draft_kind.c_str() : nullptr, or_null(own.lossy), or_null(own.bundle.notes), own.weight_bytes,
         own.cache_bytes, own.spec.vocabulary, own.cache.context, own.engine.threads, own.tokenizer.chats()});
  });
}

foretree_status foretree_tokenize(const foretree_model* model, const foretree_prompt* prompt, const int32_t** tokens,
                                  size_t* count) {
  return guarded([&] {
    thread_local Tokens ids;
    required(tokens, "tokens") = nullptr, required(count, "count") = 0;
    ids = blaming("the bundle " + required(model, "model").bundle.folder,
                  [&] { return ids_of(*model, prompt, SIZE_MAX); });
    *tokens = ids.data(), *count = ids.size();
  });
}

foretree_status foretree_token_bytes(const foretree_model* model, int32_t token, const char** bytes, size_t* length) {
  return guarded([&] {
    checked_tokens({token}, required(model, "model").spec.vocabulary, "token");
    const std::string_view spelling = model->tokenizer.vocabulary.spelling(token);
    required(bytes, "bytes") = spelling.data(), required(length, "length") = spelling.size();
  });
}

foretree_status foretree_default_options(const foretree_model* model, foretree_options* options) {
  return guarded([&] { output(options, "options", defaults_of(required(model, "model"))); });
}

foretree_status foretree_generate(foretree_model* model, const foretree_prompt* prompt, const foretree_options* given,
                                  foretree_result* result) {
  return in_turn(model, [&] {
    thread_local Result last;
    const double began = now();
    model->cancelled = false;
    if (result) size_of(result, "result");
    const Options options(given ? input(given, "options") : defaults_of(*model), model->spec.vocabulary);
    const Tokens ids = fitting_ids_of(*model, prompt);
    forgetting_on_failure(*model, [&] { last = model->generate(ids, prompt->messages, options, began); });
    foretree_result& own = last.figures;
    own.text = last.text.c_str(), own.length = last.text.size(), own.lossy = or_null(model->lossy);
    own.tokens = last.tokens.data(), own.count = last.tokens.size();
    if (result) output(result, "result", own);
  });
}

void foretree_cancel(foretree_model* model) {
  if (model) model->cancelled = true;
}

foretree_status foretree_save_prefix(foretree_model* model, const foretree_prompt* prompt, const char* path) {
  return in_turn(model, [&] {
    const std::string file = path_of(path, "path");
    const Tokens ids = fitting_ids_of(*model, prompt);
    forgetting_on_failure(*model, [&] { model->save_prefix(ids, file); });
  });
}

foretree_status foretree_load_prefix(foretree_model* model, const char* path) {
  return in_turn(model, [&] {
    const std::string file = path_of(path, "path");
    blaming("the prefix " + file, [&] { forgetting_on_failure(*model, [&] { model->load_prefix(file); }); });
  });
}

foretree_status foretree_reset(foretree_model* model) {
  return in_turn(model, [&] { model->reset(); });
}
