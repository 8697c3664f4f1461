// Prints what a bundle's draft guesses along given trees, since no text would show a wrong guess: guesses BUNDLE < JSON
// The input lists requests. Each has a prompt, a temperature, and rounds: the paths to ask about, and the tokens that
// follow.
#include <iostream>

#include "model.h"

using namespace foretree::native;

Json replay(Model& model, const Json& request) {
  foretree_options given{};
  given.max_tokens = -1, given.top_p = given.repetition_penalty = 1, given.temperature = request.at("temperature"),
  given.seed = 5;
  const Tokens prompt = request.at("prompt");
  Sequence sequence(prompt, false, Options(given, model.spec.vocabulary), model.cache.context, model.tokenizer,
                    model.noise);
  const auto advance = [&] {
    while (model.cache.length() < sequence.length()) model.target.read_chunk(sequence.tokens, sequence.length(), true);
    sequence.advance(model.target.graph["logits"].row<float>(0));
  };
  Drafter& drafter = *model.neural;
  model.cache.reuse(prompt), advance(), drafter.start(sequence);
  Json found = Json::array();
  for (const Json& round : request.at("rounds")) {
    while (drafter.lag_seconds()) drafter.catch_up();
    Tree tree;
    std::map<Tokens, Node*> nodes;
    for (const Json& step : round.at("steps")) {
      Nodes asked;
      for (const Tokens path : step) {
        Node* parent = path.empty() ? nullptr : nodes.at({path.begin(), path.end() - 1});
        Node& node = parent ? tree.emplace_back(path.back(), parent)
                            : tree.emplace_back(sequence.tokens.back(), sequence.length() - 1);
        node.proposals[kNeural].emplace(), asked.push_back(nodes[path] = &node);
      }
      drafter.guess(asked);
      for (const Node* node : asked) {
        Json& own = found.emplace_back(Json::array());
        for (const Guess& guess : *node->proposals[kNeural]) own.push_back({guess.token, guess.chance});
      }
    }
    Nodes followed;
    Tokens path;
    for (const Token token : round.at("emitted")) {
      if (nodes.count(path)) followed.push_back(nodes[path]);
      advance(), path.push_back(token);
      require_sound(sequence.tokens.back() == token, "the target wrote another token");
    }
    drafter.observe(followed);
  }
  return found;
}

int main(int, char** arguments) {
  Model model(arguments[1], {sizeof(foretree_load_options), 1, 0, 0});
  Json all = Json::array();
  for (const Json& request : Json::parse(std::cin)) all.push_back(replay(model, request));
  std::cout << all;
}
