// What draft models and heads share: their vocabulary, the target's noise, and the guesses that a pass gives.
#pragma once
#include "decoding/runner.h"
#include "drafters/drafter.h"

namespace foretree::native {

class NeuralDrafter : public Drafter {
 public:
  NeuralDrafter(Engine& engine, Runner& target, Noise& noise)
      : spec(engine.bundle.manifest.at("draft")), target_(target), noise_(&noise) {
    most_depth = depth = Graph::kNoiseRows - 1;
    const Json& bridge = field(engine.bundle.manifest, "bridge");
    if (bridge.is_null()) return;
    const size_t tokens = noise.table->shape[1];
    ArchiveReader arrays(engine.bundle.path_of(bridge), "vocabulary bridge", "");
    to_target_ = arrays.read_below("to_target", tokens);
    require_sound(int(to_target_.size()) == spec.vocabulary, "its vocabulary bridge has the wrong size");
    noise_ = &translated_.emplace(noise, to_target_);
    if (spec.json.value("kind", "model") != "model") return;  // a head reads the target's tokens, but scores only some
    pieces_ = arrays.read_below("pieces", spec.vocabulary), counts_ = arrays.read_below("counts", kMaxPieces + 1);
    require_sound(pieces_.size() == tokens * kMaxPieces && counts_.size() == tokens,
                  "its vocabulary bridge is cut short");
  }

  void start(Sequence& sequence) override {
    sequence_ = &sequence, marked_ = 0, panels_.clear();
    if (translated_) translated_->start(0);
  }

  // Adds a token of the target's as the draft reads it. Either vocabulary may be padded further than the other.
  void spell(Token token, Tokens& text) const {
    if (counts_.empty()) return text.push_back(token < spec.vocabulary || translated_ ? token : 0);
    for (const Token piece : span(pieces_).part(token * kMaxPieces, std::max(1, counts_[token]))) text.push_back(piece);
  }

  const Spec spec;

 protected:
  static constexpr int kFrequent = 32768;  // tokens: tokenizers number theirs roughly by frequency

  Buffers shared() const { return {{"noise", noise_->table}}; }
  bool trims() const { return spec.vocabulary > kFrequent && !translated_; }

  // The inputs by which a row of logits chooses the token after a node of this depth.
  void prepare_choice(const Graph& graph, size_t row, int node_depth) const {
    const int position = sequence_->length() + node_depth;
    if ((graph["temperatures"].as<float>()[row] = sequence_->options.temperature)) noise_->at(position);
    graph.put("noise_rows", row, position % Graph::kNoiseRows);
  }

  // Of a graph whose rows are these nodes, and which writes no cache.
  void run_on(const Graph& graph, const Nodes& nodes) const {
    for (size_t row = 0; row < nodes.size(); ++row) {
      graph.put("tokens", row, nodes[row]->token), prepare_choice(graph, row, nodes[row]->depth);
    }
    graph.put("live_picks", 0, nodes.size());
    graph.run(nodes.size());
    for (size_t row = 0; row < nodes.size(); ++row) nodes[row]->proposals[kNeural] = guesses_in(graph, row);
  }

  Guesses guesses_in(const Graph& graph, size_t row) const {
    Guesses guesses;
    const Span<Token> tokens = graph["guesses"].row<Token>(row);
    for (size_t rank = 0; rank < tokens.size; ++rank) {
      const Token token = translated_ ? span(to_target_)[tokens[rank]] : tokens[rank];
      if (!holds(guesses, token)) guesses.push_back({token, 0});
      std::find(guesses.begin(), guesses.end(), token)->chance += graph["chances"].row<float>(row)[rank];
    }
    return guesses;
  }

  // A head's output matrix would be most of its cost. So it scores the frequent tokens, and those near any in the text.
  void trim(const Graph& graph) {
    if (!trims() || !graph.has("wanted")) return;
    const Span<bool> wanted = graph["wanted"].as<bool>();
    const Tokens& text = sequence_->tokens;
    if (panels_.empty()) panels_.assign(kFrequent / kPanel + 1, true), panels_.resize(wanted.size);
    for (; marked_ < text.size(); ++marked_) span(panels_)[text[marked_] / kPanel] = true;
    const int recent = std::min<int>(text.size(), 48);
    const int rare =
        std::count_if(text.end() - recent, text.end(), [](Token token) { return token >= kFrequent + kPanel; });
    rare > 0.35 * recent ? wanted.fill(true) : wanted.assign(panels_);  // as in another language
  }

  // The target's, from which it chose the root's token.
  Span<float> state_before_root() const { return target_.cache.state(sequence_->length() - 2); }

  static Nodes at_depth(Nodes nodes, int wanted) {
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), [&](Node* own) { return own->depth != wanted; }),
                nodes.end());
    return nodes;
  }

  Runner& target_;
  Sequence* sequence_ = nullptr;

 private:
  static constexpr size_t kMaxPieces = 8;  // draft tokens for one of the target's

  Tokens to_target_, pieces_, counts_;
  std::optional<Noise> translated_;
  Noise* noise_;
  std::vector<char> panels_;  // that are scored
  size_t marked_ = 0;         // tokens of the text that those include
};

}  // namespace foretree::native
