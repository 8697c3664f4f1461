// What a pass costs on this machine, learned from the passes that run anyway. It is runtime/policy/latency.py's model:
//
//   seconds = bend[rows] * max(streaming * touched[rows], per_row * rows) + (per_key + per_pair * rows) * cached keys
//
// The maximum is a soft one. A Kalman filter tracks the logarithms of the factors, and takes near rows to bend alike.
#pragma once
#include <array>
#include <numeric>

#include "engine.h"

namespace foretree::native {

class Latency {
 public:
  // Only the order of magnitude of these first guesses matters.
  Latency(const Engine& engine, const Spec& spec) : window_(spec.count("window", kMaxContext)) {
    const auto figure = [&](const char* key, double least) {
      return std::clamp(spec.json.value(key, least), least, 1e15);
    };
    const std::string quant = engine.bundle.manifest.at("quant");
    const double weight_bytes = quant == "int4" ? 0.52 : quant == "int8" ? 1.02 : 4;
    const double bytes = std::min(engine.threads, 4) * 10e9, products = engine.threads * 50e9;  // a second
    idle_share_ = 1 - std::min(1.0, spec.json.contains("expert_share") ? figure("expert_share", 0) : 1);
    const double experts = figure("expert_parameters", 0), keys = figure("layers", 1) * figure("head_size", 1);
    const double active =
        std::max(1.0, figure("parameters", 1) - figure("table_parameters", 0) - experts * idle_share_);
    experts_ = experts / active;
    output_share_ = std::min(0.5, spec.vocabulary * figure("heads", 1) * figure("head_size", 1) / active);
    logs_[kStreaming] = std::log(active * weight_bytes / bytes + 100e-6 + figure("layers", 0) * 15e-6);
    logs_[kPerRow] = std::log(active * weight_bytes / products);
    logs_[kPerKey] = std::log(keys * figure("key_heads", 1) * 4 / bytes);
    logs_[kPerPair] = std::log(keys * figure("heads", 1) * 4 / products);
    first_ = logs_, start_over();
  }

  // Until it has been timed itself, this machine is taken to be as fast as another model found it.
  void resemble(const Latency& other) {
    for (int i = 0; i < kBends && passes_ <= 1; ++i) logs_[i] = first_[i] + other.logs_[i] - other.first_[i];
  }

  double seconds(int rows, int length) const { return sum(parts(rows, length, 1)); }
  double prefill_seconds(int tokens, int length) const { return seconds(kMaxRows, length) * tokens / kMaxRows; }
  bool has_timed(int rows) const { return seen_[rows]; }

  // A count of rows that has hardly been tried looks cheaper, or it might never be.
  double hoped_seconds(int rows, int length) const {
    const double hoped = seconds(rows, length) * (rows == 1 ? 1 : 0.95 + 0.05 * std::min(seen_[rows] / kFamiliar, 1.0));
    return rows == 2 && !seen_[2] ? std::min(hoped, (1 + kSecondRow) * seconds(1, length)) : hoped;
  }

  void observe(int rows, int picks, int length, double measured) {
    static const Matrix drift = covariance_of(0.01, 0.005, 0.001, 0.002);
    if (!passes_++) return;  // the first paid for first touches of memory
    const double work = 1 - output_share_ * (1 - double(picks) / rows);
    // A pass can stall, but never hurry. Until a few trees have run, one far too quick shows that others stalled.
    const int64_t trees = std::accumulate(&seen_[2], &seen_[kPrefillRows], int64_t{});
    const bool is_early = (seen_[1] || trees) && trees < kFewTrees;
    if (is_early && rows < kPrefillRows && kFarQuicker * measured < sum(parts(rows, length, work))) start_over();
    ++seen_[rows];
    Vector slopes = parts(rows, length, work), gains{};
    const double total = sum(slopes), weights = slopes[kStreaming] + slopes[kPerRow];
    const auto [knot, further] = knot_of(rows);
    slopes[knot] = weights * (1 - further), slopes[knot + 1] = weights * further;
    double variance = 0.08 * 0.08;  // of the logarithm of one timing
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) gains[i] += (covariance_[i][j] += drift[i][j]) * slopes[j] / total;
      variance += slopes[i] / total * gains[i];
    }
    const double bound = 2 * std::sqrt(variance);  // one stalled pass says little about the next
    const double step = std::clamp(std::log(std::max(measured, 1e-9) / total), -2 * bound, bound) / variance;
    for (int i = 0; i < kSize; ++i) {
      logs_[i] += gains[i] * step;
      for (int j = 0; j < kSize; ++j) covariance_[i][j] -= gains[i] * gains[j] / variance;
    }
  }

 private:
  enum { kStreaming, kPerRow, kPerKey, kPerPair, kBends };
  static constexpr double kKnots[] = {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, kMaxRows};
  static constexpr int kSize = kBends + std::size(kKnots), kPrefillRows = 16, kFewTrees = 8;
  static constexpr double kFamiliar = 3, kFarQuicker = 1.8;
  static constexpr double kSecondRow = 0.3;  // of a pass, at most, until it is tried: the prefill may have stalled
  using Vector = std::array<double, kSize>;
  using Matrix = std::array<Vector, kSize>;

  void start_over() { logs_ = first_, seen_ = {}, covariance_ = covariance_of(2, 0.8, 0.4, 0.08); }

  // `speed` moves all four factors, and `rates` those that wait on memory apart from those that compute.
  static Matrix covariance_of(double speed, double rates, double attention, double bends) {
    Matrix matrix{};
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        if (i < kBends && j < kBends) {
          matrix[i][j] =
              speed * speed + (i % 2 == j % 2) * rates * rates + (i == j && i >= kPerKey) * attention * attention;
        } else if (i >= kBends && j >= kBends) {
          const double apart = std::pow(std::log(kKnots[i - kBends] / kKnots[j - kBends]), 2);
          matrix[i][j] = bends * bends * (std::exp(-apart) + 0.2 * std::exp(-apart / 0.06));  // a tile's edge is sharp
        }
      }
    }
    return matrix;
  }

  // The knot below, and how far it is towards the next.
  static std::pair<int, double> knot_of(int rows) {
    const double* below = std::upper_bound(kKnots, std::end(kKnots) - 1, rows) - 1;
    return {kBends + (below - kKnots), std::log(rows / below[0]) / std::log(below[1] / below[0])};
  }
  static double sum(const Vector& parts) {
    return parts[kStreaming] + parts[kPerRow] + parts[kPerKey] + parts[kPerPair];
  }

  // The seconds that are owed to each factor. `work` is the share of the weights that a row is multiplied by.
  Vector parts(int rows, int length, double work) const {
    const auto [knot, further] = knot_of(rows);
    const double touched = 1 + experts_ * (idle_share_ - std::pow(idle_share_, rows));  // more rows take more experts
    const double streaming = std::pow(std::exp(logs_[kStreaming]) * touched, 4);
    const double both = streaming + std::pow(std::exp(logs_[kPerRow]) * rows * work, 4);
    const double weights = std::exp(logs_[knot] + further * (logs_[knot + 1] - logs_[knot])) * std::pow(both, 0.25);
    const double keys = window_ ? (length + std::min(length, window_)) / 2.0 : length;
    return {weights * streaming / both, weights * (1 - streaming / both), std::exp(logs_[kPerKey]) * keys,
            std::exp(logs_[kPerPair]) * keys * rows};
  }

  int window_;
  double idle_share_, experts_, output_share_;
  Vector logs_{}, first_;
  uint64_t passes_ = 0;
  Matrix covariance_;
  std::array<int64_t, kMaxRows + 1> seen_;  // passes of each row count
};

}  // namespace foretree::native
