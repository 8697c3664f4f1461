// One request: its options, its tokens so far, how the next one is chosen, and when it ends.
#pragma once
#include <unordered_map>

#include "decoding/noise.h"
#include "text/stream.h"

namespace foretree::native {

// Of a caller's array.
template <class T>
std::vector<T> copy_of(const T* values, size_t count, const std::string& name) {
  require_argument(values || !count, name + " is null, though its count is not 0");
  require_argument(count <= kMaxTextBytes, name + " has too many entries");
  return {values, values + count};
}

inline Tokens checked_tokens(Tokens tokens, int vocabulary, const std::string& name) {
  for (const Token token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    require_argument(false, name + " holds the token " + std::to_string(token) + ", and the model has " +
                                std::to_string(vocabulary));
  }
  return tokens;
}

inline std::string checked_text(const char* text, const std::string& name) {
  require_argument(text, name + " is null");
  require_argument(is_utf8(text), name + " is not valid UTF-8");
  return text;
}

struct Options : foretree_options {
  Options(const foretree_options& given, int vocabulary)
      : foretree_options(given),
        biased(checked_tokens(copy_of(bias_tokens, bias_count, "bias_tokens"), vocabulary, "bias_tokens")),
        ends(checked_tokens(copy_of(stop_tokens, stop_token_count, "stop_tokens"), vocabulary, "stop_tokens")),
        bias_values(copy_of(biases, bias_count, "biases")) {
    require_argument(max_tokens >= -1, "max_tokens must be -1 or more");
    require_argument(temperature >= 0 && temperature <= 1000, "temperature must be from 0 to 1000");
    require_argument(top_k >= -1, "top_k must not be negative");
    require_argument(top_p > 0 && top_p <= 1, "top_p must be above 0, and at most 1");
    require_argument(min_p >= 0 && min_p <= 1, "min_p must be from 0 to 1");
    require_argument(repetition_penalty >= 0.001 && repetition_penalty <= 1000,
                     "repetition_penalty must be from 0.001 to 1000");
    require_argument(std::abs(frequency_penalty) <= 2, "frequency_penalty must be from -2 to 2");
    require_argument(std::abs(presence_penalty) <= 2, "presence_penalty must be from -2 to 2");
    require_argument(uint32_t(ignore_eos | plain) <= 1, "ignore_eos and plain must be 0 or 1");
    require_argument(std::set(biased.begin(), biased.end()).size() == biased.size(), "bias_tokens holds a token twice");
    for (const float bias : bias_values) {
      require_argument(bias == -INFINITY || std::abs(bias) <= 1e30f, "a bias must be -INFINITY, or from -1e30 to 1e30");
    }
    for (const char* stop : copy_of(stops, stop_count, "stops")) {
      require_argument(!stop_texts.emplace_back(checked_text(stop, "a stop string")).empty(), "a stop string is empty");
    }
    top_k = std::clamp<int64_t>(top_k, 0, vocabulary);
  }

  bool penalizes() const { return repetition_penalty != 1 || frequency_penalty || presence_penalty; }
  bool filters() const { return temperature && (top_k || top_p < 1 || min_p); }

  Tokens biased, ends;
  std::vector<float> bias_values;
  Words stop_texts;
};

class Sequence {
 public:
  Sequence(const Tokens& prompt, bool is_reply, Options given, int context, const Tokenizer& tokenizer, Noise& noise)
      : options(std::move(given)),
        prompt_length(prompt.size()),
        tokens(prompt),
        text(tokenizer, is_reply ? Tokens() : prompt, options.stop_texts, is_reply),
        noise(noise),
        limit_(prompt_length + std::min<uint64_t>(context - prompt_length, options.max_tokens)) {
    noise.start(options.seed);
    for (const Token token : prompt) count_of(token);
    if (!room()) end("length");
  }

  int length() const { return tokens.size(); }
  int room() const { return limit_ - length(); }
  bool is_token(Token token) const { return token >= 0 && token < noise.table->shape[1]; }
  Span<const Token> output() const { return span(tokens).part(prompt_length, length() - prompt_length); }

  // Appends what plain decoding would after these logits, which it spoils. Every token passes through here alone, so a
  // round of several ends where plain decoding would.
  void advance(Span<float> logits) {
    if ((options.mask || options.penalizes() || options.bias_count) && !adjust(logits)) return end("stop");
    const Token token =
        kernels_.sample({logits.data, options.temperature ? noise.at(length()).data : nullptr, int(logits.size),
                         options.temperature, int(options.top_k), options.top_p, options.min_p});
    if (token < 0) require_finite(logits);
    tokens.push_back(token);
    ++count_of(token);
    if (holds(options.ends, token) || text.add(token)) return end("stop");
    if (!room()) end("length");
  }

  void end(std::string_view reason) { finish_reason = text.finish() && reason == "length" ? "stop" : reason.data(); }

  static void require_finite(Span<float> logits) {
    const bool is_finite = chosen_kernels()->sample({logits.data, nullptr, int(logits.size), 0, 0, 1, 0}) >= 0;
    require_sound(is_finite, "its logits are NaN or infinite; `foretree inspect --verify` checks its weights");
  }

  const Options options;
  const int prompt_length;
  Tokens tokens;
  TextStream text;
  Noise& noise;
  const char* finish_reason = nullptr;

 private:
  // False if the mask ends the output.
  bool adjust(Span<float> logits) {
    const int vocabulary = logits.size;
    require_finite(logits);  // the rest could hide a NaN
    if (options.mask) {
      const std::unique_ptr<bool[]> allowed(new bool[vocabulary]);
      std::fill_n(allowed.get(), vocabulary, true);
      if (!options.mask(options.user, output().data, output().size, allowed.get(), vocabulary)) return false;
      for (int token = 0; token < vocabulary; ++token)
        logits.data[token] = allowed[token] ? logits.data[token] : -INFINITY;
    }
    for (size_t at = 0; at < options.biased.size(); ++at) logits[options.biased[at]] += options.bias_values[at];
    if (std::all_of(logits.begin(), logits.end(), [](float logit) { return logit == -INFINITY; })) {
      require_argument(false, "the mask and the biases forbid every token");
    }
    if (options.penalizes()) {
      kernels_.penalize({logits.data, counted_.data(), counts_.data(), int(counts_.size()),
                         float(options.repetition_penalty), float(options.frequency_penalty),
                         float(options.presence_penalty)});
    }
    return true;
  }

  // How often it was emitted: 0 if only the prompt has it.
  int32_t& count_of(Token token) {
    const auto [found, is_new] = places_.try_emplace(token, counted_.size());
    if (is_new) counted_.push_back(token), counts_.push_back(0);
    return counts_[found->second];
  }

  const Kernels& kernels_ = *chosen_kernels();
  const int limit_;
  std::unordered_map<Token, size_t> places_;
  Tokens counted_, counts_;
};

}  // namespace foretree::native
