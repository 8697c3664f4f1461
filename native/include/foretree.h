// Foretree's C interface: it runs a bundle with speculative decoding, and writes the tokens that the Python runtime
// does.
//
// Structs. Set `size` to the struct's sizeof, and zero what you do not use. Later releases only add fields at the end.
// Text is UTF-8. Arguments are only borrowed for the call.
// Errors. No function throws or aborts. After any status but FORETREE_OK, foretree_last_error names the cause, and the
// model is still usable.
// Threads. A model may move between threads, and different models run independently. Of the functions marked "takes a
// turn", one runs on a model at a time: another, even from a callback, gives FORETREE_BUSY at once. All the others may
// be called from any thread at any time, except that foretree_free must be the last call on its model and overlap none.
#ifndef FORETREE_H
#define FORETREE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct foretree_model foretree_model;

typedef enum foretree_status {
  FORETREE_OK = 0,
  FORETREE_INVALID_ARGUMENT = 1,
  FORETREE_BAD_FILE = 2,     // a bundle or a prefix is missing, damaged or another model's; or cannot be written
  FORETREE_UNSUPPORTED = 3,  // it needs the Python runtime, or a later release
  FORETREE_TOO_LONG = 4,     // for the context
  FORETREE_BUSY = 5,
  FORETREE_NO_MEMORY = 6,
  FORETREE_FAILED = 7
} foretree_status;

const char* foretree_version(void);

// Of this thread's last failure, and valid until its next one. Never null.
const char* foretree_last_error(void);

typedef struct foretree_load_options {
  size_t size;
  int32_t threads;      // 0 for one for each physical core
  int32_t context;      // 0 for the bundle's, which is also the most
  int32_t map_weights;  // 1 maps them instead of reading them. Their files must then not change until foretree_free
} foretree_load_options;

// `options` may be null. On failure, *model is null.
foretree_status foretree_load(const char* bundle, const foretree_load_options* options, foretree_model** model);

// Null is allowed.
void foretree_free(foretree_model* model);

// Its strings last as long as the model.
typedef struct foretree_info {
  size_t size;
  const char* name;
  const char* architecture;
  const char* quant;
  const char* instruction_set;
  const char* drafter;  // the kind of its draft model or head; null if only the suffix matcher drafts
  const char* lossy;    // null, or the setting by which the export left layers out
  const char* notes;    // null, or lines that say what was left out, or is amiss
  uint64_t weight_bytes, cache_bytes;
  int32_t vocabulary, context, threads;
  int32_t chats;  // 1 if it takes messages
} foretree_info;

foretree_status foretree_get_info(const foretree_model* model, foretree_info* info);

typedef struct foretree_message {
  size_t size;
  const char* role;     // "system", "user" or "assistant"
  const char* content;  // a special token's text in it stays text
} foretree_message;

enum { FORETREE_THINKING_DEFAULT = 0, FORETREE_THINKING_ON = 1, FORETREE_THINKING_OFF = 2 };

// Exactly one of: text to continue, in which special tokens count; messages to answer; or token ids.
typedef struct foretree_prompt {
  size_t size;
  const char* text;
  const foretree_message* messages;
  size_t message_count;
  const int32_t* tokens;
  size_t token_count;
  int64_t thinking;  // with messages, for a chat template that has the setting enable_thinking
} foretree_prompt;

// The ids that foretree_generate would read: for messages, the chat prompt. They last until this thread's next
// foretree_tokenize, and may be more than the context.
foretree_status foretree_tokenize(const foretree_model* model, const foretree_prompt* prompt, const int32_t** tokens,
                                  size_t* count);

// What a token spells, which need not be whole characters and has no terminating zero. It lasts as long as the model.
foretree_status foretree_token_bytes(const foretree_model* model, int32_t token, const char** bytes, size_t* length);

// Gets each round's tokens, and the text that is now certain: whole characters, perhaps none, with a terminating zero.
// Returning false cancels.
typedef bool (*foretree_stream)(void* user, const char* text, size_t length, const int32_t* tokens, size_t count);

// Is asked once for each token, with the output so far, and never about a guess: so it needs no way to roll back.
// It clears the entries of `allowed` for tokens that may not come next. Returning false ends the output, as a stop.
typedef bool (*foretree_mask)(void* user, const int32_t* output, size_t count, bool* allowed, size_t vocabulary);

// Start from foretree_default_options. Logits go through the mask, biases, penalties, temperature, top_k, top_p, min_p.
typedef struct foretree_options {
  size_t size;
  int64_t max_tokens;  // -1 for as many as fit
  uint64_t seed;
  double temperature;  // 0 is greedy
  int64_t top_k;       // 0 for all
  double top_p, min_p;
  double repetition_penalty, frequency_penalty, presence_penalty;
  const int32_t* bias_tokens;
  const float* biases;  // added to those tokens' logits; -INFINITY forbids one
  size_t bias_count;
  const char* const* stops;  // the text ends before the first of these
  size_t stop_count;
  const int32_t* stop_tokens;  // further end tokens
  size_t stop_token_count;
  int32_t ignore_eos;      // 1 goes on past the model's own end tokens
  int32_t plain;           // 1 turns drafting off, which changes only the speed
  foretree_stream stream;  // both may be null, and run on the calling thread
  foretree_mask mask;
  void* user;
} foretree_options;

// The bundle's, with a new random seed. Set options->size first.
foretree_status foretree_default_options(const foretree_model* model, foretree_options* options);

// Its pointers last until this thread's next foretree_generate returns.
typedef struct foretree_result {
  size_t size;
  const char* text;  // with a terminating zero. A model can also write a zero byte
  size_t length;
  const int32_t* tokens;
  size_t count;
  const char* finish_reason;  // "stop", "length" or "cancelled"
  const char* lossy;          // as in foretree_info, and as long as the model
  int32_t prompt_tokens, reused_tokens;
  int32_t rounds, drafted;  // passes that gave tokens, and the guesses that they checked
  double first_token_seconds, seconds;
} foretree_result;

// Takes a turn. The model keeps its last text, and does not read again what the next prompt shares with that.
// `options` and `result` may be null.
foretree_status foretree_generate(foretree_model* model, const foretree_prompt* prompt, const foretree_options* options,
                                  foretree_result* result);

// Ends the foretree_generate that is running, after its current pass; with none, it does nothing. Null is allowed, and
// so is a call from a signal handler.
void foretree_cancel(foretree_model* model);

// Each takes a turn. A prefix is a prompt's cache, in a file that the Python runtime shares. Saving one and loading one
// both make it the model's last text.
foretree_status foretree_save_prefix(foretree_model* model, const foretree_prompt* prompt, const char* path);
foretree_status foretree_load_prefix(foretree_model* model, const char* path);

// Takes a turn. Forgets the last text, and how well drafting has gone.
foretree_status foretree_reset(foretree_model* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
