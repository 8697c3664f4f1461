// Answers a question, and prints the text as it comes: answer BUNDLE QUESTION
#include <foretree.h>
#include <stdio.h>

static bool print(void* file, const char* text, size_t length, const int32_t* tokens, size_t count) {
  (void)tokens, (void)count;
  return fwrite(text, 1, length, file) == length && fflush(file) == 0;  // false cancels
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: answer BUNDLE QUESTION\n", stderr);
    return 2;
  }
  foretree_message question = {.size = sizeof question, .role = "user", .content = argv[2]};
  foretree_prompt prompt = {.size = sizeof prompt, .messages = &question, .message_count = 1};
  foretree_options options = {.size = sizeof options};
  foretree_model* model;

  foretree_status status = foretree_load(argv[1], NULL, &model);
  if (status == FORETREE_OK) status = foretree_default_options(model, &options);
  options.max_tokens = 200;
  options.stream = print;
  options.user = stdout;
  if (status == FORETREE_OK) status = foretree_generate(model, &prompt, &options, NULL);
  puts("");
  if (status != FORETREE_OK) fprintf(stderr, "%s\n", foretree_last_error());
  foretree_free(model);
  return status != FORETREE_OK;
}
