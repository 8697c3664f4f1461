// One model's cache for one text. It holds committed tokens, and after them pending slots for the rows of this round.
//
// A recurrent layer's state cannot be cut back, so it has snapshots. A pass only stashes what each row would change in
// it, and the next pass folds the accepted ones in.
#pragma once
#include <optional>

#include "archive.h"
#include "engine.h"

namespace foretree::native {

using Slots = std::vector<int>;

class Cache {
 public:
  struct Pending {
    Token token;
    int parent, depth;  // the parent is a slot, or -1 for the last committed token
  };

  // With `keeps_states`, it also holds any hidden states that the role's graph gives for a head.
  Cache(Engine& engine, const std::string& role, int context, bool keeps_states)
      : context(context),
        blocks((context + kMaxRows + kBlock - 1) / kBlock),
        state_size(keeps_states ? state_size_of(engine.bundle.graphs().at(role)) : 0),
        end_tokens(tokens_of(engine.bundle.manifest.at("text").value("end_tokens", Json::array()))),
        commit_(engine, role + "_commit", 1, blocks, {}),
        states_(sizeof(float) * state_size * (context + kMaxRows)) {
    for (const auto& [name, buffer] : commit_.buffers) {
      if (name.rfind("cache.", 0) == 0) buffers[name] = keys_[name] = buffer;
    }
    if (const Json& fold = field(engine.bundle.graphs(), role + "_fold"); !fold.is_null()) {
      buffers.merge(Buffers(fold_.emplace(engine, role + "_fold", 1, blocks, Buffers{}).buffers));
      for (const auto& [name, kind] : fold.at("caches").items()) {
        if (kind == "recurrent") recurrent_.emplace_back(name, (*fold_)[name].memory.bytes);
      }
    }
    for (const auto& [name, buffer] : buffers) engine.cache_bytes += buffer->bytes;
    engine.cache_bytes += states_.bytes.size;
  }

  int length() const { return tokens.size(); }

  // Of a committed token; or, counting on, of a pending slot.
  Span<float> state(size_t place) const {
    return Span<float>{reinterpret_cast<float*>(states_.bytes.data), states_.bytes.size / 4}.row(place, state_size);
  }

  // Keeps as much as it can of this text, short of the last token.
  void reuse(const Tokens& text) {
    const auto last = text.end() - !text.empty();
    rewind(std::mismatch(text.begin(), last, tokens.begin(), tokens.end()).first - text.begin());
    // A later prompt is likely to part from this one after its first message or its last two, or at its end.
    marks_.clear();
    for (auto token = text.begin(); token != last; ++token) {
      if (holds(end_tokens, *token)) marks_.push_back(token - text.begin() + 1);
    }
    if (marks_.size() > 3) marks_.erase(marks_.begin() + 1, marks_.end() - 2);
    if (marks_.empty() || last - text.begin() - marks_.back() >= kNear) marks_.push_back(last - text.begin());
  }

  // Keeps at most this many tokens. With none, it also recovers from a pass that failed.
  void rewind(int kept) {
    pending.clear();
    if (fold_ && (kept < length() || !kept)) {
      snapshots_.erase(snapshots_.upper_bound(kept), snapshots_.end());
      kept = snapshots_.empty() ? 0 : snapshots_.rbegin()->first;
      for (const auto& [name, memory] : recurrent_) kept ? memory.assign(snapshots_[kept].at(name)) : memory.fill(0);
      waiting() = 0;
    }
    tokens.resize(kept);
  }

  // Takes the next pending slot.
  int open(Token token, int parent) {
    pending.push_back({token, parent, parent < 0 ? 0 : pending[parent].depth + 1});
    return pending.size() - 1;
  }

  // The inputs for these slots as the rows of a pass. Those that are `picked` get logits, in that order.
  void write(const Graph& graph, const Slots& rows, const Slots& picked) const {
    for (size_t row = 0; row < rows.size(); ++row) {
      graph.put("tokens", row, pending[rows[row]].token);
      graph.put("positions", row, length() + pending[rows[row]].depth);
      graph.put("slots", row, length() + rows[row]);
      if (!graph.has("mask")) continue;
      const Span<bool> seen = graph["mask"].row<bool>(row);
      seen.fill(false);
      for (int slot = rows[row]; slot >= 0; slot = pending[slot].parent) seen[slot] = true;
    }
    for (size_t pick = 0; pick < kMaxPicks; ++pick) {
      graph.put("picks", pick,
                pick < picked.size() ? std::find(rows.begin(), rows.end(), picked[pick]) - rows.begin() : 0);
    }
    graph.put("lengths", 0, length()), graph.put("live", 0, rows.size()), graph.put("live_picks", 0, picked.size());
  }

  void run(const Graph& graph, int rows) {
    graph.run(rows);
    if (fold_) waiting() = 0;
  }

  // Commits a path of pending slots, and drops the rest.
  void commit(const Slots& path) {
    int moves = 0;
    for (int place = 0; place < int(path.size()); ++place) {
      if (path[place] == place) continue;
      commit_["moves"].row<int32_t>(moves++).assign(Tokens{0, length() + path[place], length() + place});
      state(length() + place).assign(state(length() + path[place]));
    }
    commit_.put("live_moves", 0, moves);
    if (moves) commit_.run();
    for (const int slot : path) {
      tokens.push_back(pending[slot].token);
      if (!fold_) continue;
      fold_->put("replay", waiting()++, slot);
      if (length() % kPeriod == 0 || holds(marks_, length())) take_snapshot();
    }
    pending.clear();
  }

  void save(ArchiveWriter& archive, const std::string& section) {
    archive.write(section + "tokens", span(tokens));
    if (state_size) archive.write(section + "states", used_states(length()), length());
    for (const auto& [name, buffer] : keys_) {
      clear_past_end(*buffer);
      archive.write(section + name, used_blocks(*buffer, length()), 1);
    }
    if (!fold_) return;
    take_snapshot();
    Tokens lengths;
    for (const auto& [length, arrays] : snapshots_) {
      lengths.push_back(length);
      for (const auto& [name, bytes] : arrays)
        archive.write(section + std::to_string(length) + "/" + name, span(bytes));
    }
    archive.write(section + "snapshots", span(lengths));
  }

  void load(ArchiveReader& archive, const std::string& section, const Tokens& text) {
    rewind(0);
    if (state_size) used_states(text.size()).assign(archive.read<float>(section + "states"));
    for (const auto& [name, buffer] : keys_)
      used_blocks(*buffer, text.size()).assign(archive.read<char>(section + name));
    for (const int length : fold_ ? archive.read_below(section + "snapshots", text.size() + 1) : Tokens()) {
      for (const auto& [name, memory] : recurrent_) {
        snapshots_[length][name].resize(memory.size);
        span(snapshots_[length][name]).assign(archive.read<char>(section + std::to_string(length) + "/" + name));
      }
    }
    (tokens = text).push_back(0);  // one too many, so that the last snapshot is restored
    rewind(text.size());
  }

  const int context, blocks;
  const size_t state_size;
  const Tokens end_tokens;
  Buffers buffers;  // all that a pass shares with it
  Tokens tokens;
  std::vector<Pending> pending;

 private:
  static constexpr int kPeriod = 512;  // tokens between the snapshots that any text gets
  static constexpr int kNear = 32;     // tokens that are read again, rather than spared by a snapshot of their own
  static constexpr size_t kMostSnapshots = 5;

  static size_t state_size_of(const Json& graph) {
    const Json& states = field(graph.at("outputs"), "states");
    return states.is_null() ? 0 : whole(states.at("shape").at(1), 1, 1 << 20);
  }
  int32_t& waiting() const { return (*fold_)["replay_counts"].as<int32_t>()[0]; }  // slots that are not yet folded in
  Span<float> used_states(size_t count) const { return {state(count).data - count * state_size, count * state_size}; }
  Span<char> used_blocks(const Buffer& buffer, size_t count) const {
    return buffer.memory.bytes.part(0, (count + kBlock - 1) / kBlock * (buffer.bytes / blocks));
  }

  void take_snapshot() {
    run(*fold_, 1);
    for (const auto& [name, memory] : recurrent_) snapshots_[length()][name].assign(memory.begin(), memory.end());
    while (snapshots_.size() > kMostSnapshots) {  // of the older ones, that which spares the fewest tokens goes
      std::pair least(kMaxContext + 1, 0);
      int previous = 0;
      for (auto own = snapshots_.begin(); own != std::prev(snapshots_.end(), 3); ++own) {
        least = std::min(least, {own->first - std::exchange(previous, own->first), own->first});
      }
      snapshots_.erase(least.second);
    }
  }

  // The rest of the last block may hold an earlier text's keys and values, which must not get into a file.
  void clear_past_end(const Buffer& buffer) const {
    const size_t used = length() % kBlock, line = kBlock * buffer.item_bytes, lines = span(buffer.shape)[4];
    const size_t size = lines / kBlock * kBlock;  // at int8, two more lines hold a scale for each slot
    const Span<char> block = buffer.memory.bytes.row(length() / kBlock, buffer.bytes / blocks);
    for (size_t half = 0; half < block.size / (lines * line); ++half) {
      const Span<char> own = block.row(half, lines * line);
      for (size_t at = 0; at < size; ++at) {  // keys are [dimension, slot], and values [strip, slot, dimension]
        const size_t kept = half % 2 == 0 ? used * buffer.item_bytes : at % kBlock < used ? line : 0;
        own.part(at * line + kept, line - kept).fill(0);
      }
      if (size < lines) own.part(size * line + used * kScaleRows, (kBlock - used) * kScaleRows).fill(0);
    }
  }

  Graph commit_;
  std::optional<Graph> fold_;
  Buffers keys_;  // and values
  std::vector<std::pair<std::string, Span<char>>> recurrent_;
  Memory states_;
  std::vector<int> marks_;                                             // lengths that are to get a snapshot
  std::map<int, std::map<std::string, std::vector<char>>> snapshots_;  // by length, and by name
};

}  // namespace foretree::native
