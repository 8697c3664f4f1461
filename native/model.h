// A loaded bundle, and its decoding loop. One round is: draft a tree, run it, verify, commit, emit, learn.
#pragma once
#include <atomic>

#include "drafters/block.h"
#include "drafters/heads.h"
#include "drafters/models.h"
#include "policy/planner.h"

namespace foretree::native {

struct Result {
  std::string text;
  Tokens tokens;
  foretree_result figures{};
};

class Model {
 public:
  Model(const std::string& folder, const foretree_load_options& options)
      : bundle(folder),
        spec(bundle.manifest.at("target")),
        tokenizer(read_tokenizer(bundle)),
        engine(bundle, options.threads ? options.threads : default_threads(), options.map_weights),
        cache(engine, "target", context_for(options.context), true),
        target(engine, "target", spec, cache),
        noise(spec.vocabulary) {
    require_sound(span(target.graph["logits"].shape)[1] == spec.vocabulary, "its vocabulary is not its graphs'");
    if (const Json& draft = field(bundle.manifest, "draft"); !draft.is_null()) {
      draft_kind = draft.value("kind", "model");
      if (!draft.value("pays", true)) {
        bundle.notes += "the draft is left out: the export measured that it does not pay\n";
      } else if (!(neural = open_draft())) {
        bundle.notes += "the drafter " + draft_kind + " is left out: it needs the Python runtime\n";
      }
    }
    if (!field(bundle.manifest, "drafter_state").is_null()) {
      bundle.notes += "the warm drafting tables are left out: they need the Python runtime\n";
    }
    reset();
  }

  void reset() {
    forget_text();
    planner_.emplace(target.latency, &suffix_, neural.get());
  }

  // A pass that failed may have left anything in the caches.
  void forget_text() {
    cache.rewind(0);
    if (neural) neural->reset();
  }

  Result generate(const Tokens& prompt, bool is_reply, Options options, double began) {
    if (!options.ignore_eos) options.ends.insert(options.ends.end(), cache.end_tokens.begin(), cache.end_tokens.end());
    Sequence sequence(prompt, is_reply, std::move(options), cache.context, tokenizer, noise);
    Result result;
    foretree_result& figures = result.figures;
    const auto emit = [&] {
      const std::string text = sequence.text.take();
      const Span<const Token> tokens =
          sequence.output().part(result.tokens.size(), sequence.output().size - result.tokens.size());
      if (result.tokens.empty()) figures.first_token_seconds = now() - began;
      result.text += text, result.tokens.insert(result.tokens.end(), tokens.begin(), tokens.end());
      const foretree_stream stream = text.empty() && !tokens.size ? nullptr : sequence.options.stream;
      if (stream && !stream(sequence.options.user, text.c_str(), text.size(), tokens.data, tokens.size))
        cancelled = true;
    };
    const auto goes_on = [&] { return !sequence.finish_reason && !cancelled; };

    if (goes_on()) cache.reuse(prompt), figures.reused_tokens = cache.length();
    while (goes_on() && cache.length() < sequence.prompt_length) target.read_chunk(prompt, prompt.size(), true);
    if (goes_on()) sequence.advance(logits(0)), figures.rounds = 1;
    const bool drafts = goes_on() && !sequence.options.plain;
    if (drafts) planner_->start(sequence);
    for (;; ++figures.rounds) {
      while (drafts && goes_on() && planner_->catch_up()) continue;
      if (emit(); !goes_on()) break;
      figures.drafted += round(sequence, drafts);
    }
    if (!sequence.finish_reason) sequence.end("cancelled"), emit();
    if (drafts) planner_->finish();
    figures.finish_reason = sequence.finish_reason, figures.prompt_tokens = prompt.size(),
    figures.seconds = now() - began;
    return result;
  }

  void save_prefix(const Tokens& prompt, const std::string& path) {
    ArchiveWriter archive(path, kPrefix, identity());
    save(target, prompt, archive, "target/");
    if (prefix_holds_draft()) {
      const std::unique_ptr<NeuralDrafter> left_out = neural ? nullptr : open_draft();
      auto& draft = static_cast<ModelDrafter&>(neural ? *neural : *left_out);
      Tokens text;
      for (const Token token : prompt) draft.spell(token, text);
      text.resize(std::min<size_t>(text.size(), draft.cache.context));
      save(draft.runner, text, archive, "draft/");
    }
    archive.finish();
  }

  void load_prefix(const std::string& path) {
    ArchiveReader archive(path, kPrefix, identity());
    const Tokens text = archive.read_below("target/tokens", spec.vocabulary);
    require_fit(text.size(), "the prefix in " + path);
    cache.load(archive, "target/", text);
    if (!neural || !prefix_holds_draft()) return;
    Cache& own = static_cast<ModelDrafter&>(*neural).cache;
    const Tokens pieces = archive.read_below("draft/tokens", neural->spec.vocabulary);
    if (int(pieces.size()) <= own.context) own.load(archive, "draft/", pieces);
  }

  void require_fit(size_t tokens, const std::string& name) const {
    if (tokens <= size_t(cache.context)) return;
    throw Error(FORETREE_TOO_LONG, name + " has " + std::to_string(tokens) + " tokens, more than the context of " +
                                       std::to_string(cache.context));
  }

  Bundle bundle;
  const Spec spec;
  const Tokenizer tokenizer;
  Engine engine;
  Cache cache;
  Runner target;
  Noise noise;
  std::string draft_kind;
  std::unique_ptr<NeuralDrafter> neural;
  std::atomic<bool> cancelled = false;

 private:
  static constexpr const char* kPrefix = "prefix cache";

  // Returns how many guesses it checked.
  int round(Sequence& sequence, bool drafts) {
    Tree tree;
    Node* node = &tree.emplace_back(sequence.tokens.back(), cache.length());
    if (drafts) planner_->plan(tree);
    Slots rows, kept;
    add_rows(*node, -1, rows);
    target.run(rows, rows);
    // Each token is the one that plain decoding would choose. A guess only saves the pass for the next.
    Nodes path;
    for (; node && node->slot >= 0 && !sequence.finish_reason; node = node->child(node->next)) {
      sequence.advance(logits(node->slot));
      node->next = sequence.tokens.back();
      path.push_back(node), kept.push_back(node->slot);
    }
    cache.commit(kept);
    if (drafts) planner_->learn(path);
    return rows.size() - 1;
  }

  void add_rows(Node& node, int parent, Slots& rows) {
    rows.push_back(node.slot = cache.open(node.token, parent));
    for (Node* child : node.children) {
      if (child->verified) add_rows(*child, node.slot, rows);
    }
  }

  Span<float> logits(int pick) const { return target.graph["logits"].row<float>(pick); }

  std::unique_ptr<NeuralDrafter> open_draft() {
    const auto is = [&](std::initializer_list<const char*> kinds) { return holds(kinds, draft_kind); };
    if (is({"model"})) return std::make_unique<ModelDrafter>(engine, target, noise);
    if (is({"pard"})) return std::make_unique<PardDrafter>(engine, target, noise);
    if (is({"eagle", "eagle3", "mtp"})) return std::make_unique<EagleDrafter>(engine, target, noise);
    if (is({"medusa", "mlp"})) return std::make_unique<StagedDrafter>(engine, target, noise);
    if (is({"dflash", "dspark"})) return std::make_unique<BlockDrafter>(engine, target, noise);
    if (is({"assistant"})) return std::make_unique<AssistantDrafter>(engine, target, noise);
    return nullptr;
  }

  static Tokenizer read_tokenizer(const Bundle& bundle) {
    ArchiveReader tables(bundle.path_of(Bundle::kTextTables), "text tables", bundle.hash_of("tokenizer.json"));
    const std::vector<char> text = tables.read<char>("description");
    Json description = parse_json({text.data(), text.size()});
    for (const char* key : {"chat_template", "special_tokens"}) {
      const Json &made_for = field(description, key), &given = field(bundle.manifest.at("text"), key);
      if (made_for == given || (made_for.empty() && given.empty())) continue;
      description.erase("chat");
      description["chat_lacks"] = "the edited chat template: run `foretree upgrade` on the bundle";
    }
    return Tokenizer(description, tables);
  }

  int context_for(int wanted) const {
    require_argument(wanted <= spec.context, "context must be at most the bundle's " + std::to_string(spec.context));
    return wanted ? wanted : spec.context;
  }

  // As in Python, a draft model's cache goes along with the target's. A head's is soon rebuilt from the hidden states.
  bool prefix_holds_draft() const { return draft_kind == "model" || draft_kind == "pard"; }

  // A prefix fits the same weights; and the same target graph, since that decides which hidden states are kept.
  std::string identity() const {
    std::set<std::string> files = {bundle.graphs().at("target").at("file").get<std::string>()};
    for (const Json& graph : bundle.graphs()) {
      if (const Json& weights = field(graph, "weights"); !weights.is_null())
        files.insert(weights.at("file").get<std::string>());
    }
    std::multiset<std::string> hashes;
    for (const std::string& file : files) hashes.insert(bundle.hash_of(file));
    std::string joined;
    for (const std::string& hash : hashes) joined += (joined.empty() ? "" : " ") + hash;
    return joined;
  }

  static void save(Runner& runner, const Tokens& text, ArchiveWriter& archive, const std::string& section) {
    for (runner.cache.reuse(text); runner.cache.length() < int(text.size());)
      runner.read_chunk(text, text.size(), true);
    Sequence::require_finite(runner.graph["logits"].row<float>(0));
    runner.cache.save(archive, section);
  }

  SuffixDrafter suffix_;
  std::optional<Planner> planner_;
};

}  // namespace foretree::native
