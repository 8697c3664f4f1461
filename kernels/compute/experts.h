// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once.
// Ties go to the lower expert, and a row adds its experts' outputs in the order of their numbers.
#pragma once
#include "compute/norm.h"
#include "compute/tasks.h"

namespace foretree::FORETREE_SET {

struct Route {
  int expert;
  float weight;
  int place;  // among the rows of all experts
};

inline void route_row(const Experts& op, const float* logits, Route* routes) {
  float chances[kMaxExperts], merits[kMaxExperts];
  Lanes largest = splat(-kInfinity), total = splat(0);
  const auto logits_at = [&](int i) { return load_some(logits + i, op.count - i, -kInfinity); };
  for (int i = 0; i < op.count; i += kLanes) largest = max(logits_at(i), largest);
  const Lanes peak = splat(max_of(largest));
  for (int i = 0; i < op.count; i += kLanes) {
    const Lanes chance = op.sigmoid ? sigmoid(logits_at(i)) : exp(logits_at(i) - peak);
    store(chances + i, chance), total = total + chance;
  }
  const Lanes divisor = splat(op.sigmoid ? 1 : sum_of(total));
  for (int i = 0; i < op.count; i += kLanes) {
    const Lanes chance = load(chances + i) / divisor;
    store(chances + i, chance);
    store(merits + i, op.bias ? chance + load_some(op.bias + i, op.count - i) : logits_at(i));
  }
  int best[kMaxExperts], found = 0;
  for (int expert = 0; expert < op.count; ++expert) {
    if (found == op.chosen && !(merits[expert] > merits[best[found - 1]])) continue;
    int at = found < op.chosen ? found++ : found - 1;
    for (; at && merits[expert] > merits[best[at - 1]]; --at) best[at] = best[at - 1];
    best[at] = expert;
  }
  float sum = op.sigmoid ? 1e-6f : 0;
  for (int i = 0; i < op.chosen; ++i) {
    int at = i;
    for (; at && routes[at - 1].expert > best[i]; --at) routes[at] = routes[at - 1];
    routes[at] = {best[i], chances[best[i]], 0}, sum += chances[best[i]];
  }
  for (int i = 0; op.renormalises && i < op.chosen; ++i) routes[i].weight /= sum;
}

inline Matrix matrix_of(Matrix first, int expert) {
  const size_t weights = size_t(expert) * first.panels * kPanel * first.inputs;
  first.values = static_cast<const char*>(first.values) + weights * first.bits / 8;
  if (first.bits < 32) first.scales += weights / first.group;
  first.gain += size_t(expert) * first.inputs;
  return first;
}

inline void run_in_order(const void*, void (*task)(void*, size_t), size_t count, void* data) {
  for (size_t index = 0; index < count; ++index) task(data, index);
}

// The experts that have rows, busiest first. A thread takes whole experts, and so waits for nobody, but all threads
// share the first `shared`: those that would hold the others up, or would not go round.
struct Schedule {
  int experts[kMaxExperts], count = 0, shared = 0;

  Schedule(const Experts& op, const int* rows, int threads) {
    constexpr int kFreeRows = 8;  // that cost no more than reading the weights
    for (int expert = 0; expert < op.count; ++expert) {
      if (!rows[expert]) continue;
      int at = count++;
      for (; at && rows[experts[at - 1]] < rows[expert]; --at) experts[at] = experts[at - 1];
      experts[at] = expert;
      shared += rows[expert] > greater(kFreeRows, op.rows * op.chosen / (2 * threads));
    }
    shared += (count - shared) % threads;
  }
};

template <void (*Product)(const Linear&, const Pool&)>
void experts(const Experts& op, const Pool& pool) {
  const size_t pairs = size_t(op.rows) * op.chosen;
  const size_t floats = pairs * (op.size + op.inner) + size_t(op.rows) * op.size;
  auto* outputs = static_cast<float*>(
      scratch(Scratch::kOperator, floats * sizeof(float) + pairs * (sizeof(Route) + sizeof(int32_t))));
  float *inner = outputs + pairs * op.size, *normalised = inner + pairs * op.inner;
  auto* routes = reinterpret_cast<Route*>(outputs + floats);
  auto* picks = reinterpret_cast<int32_t*>(routes + pairs);

  const bool many = pairs * op.size >= 32768;
  for_each(pool, many, op.rows, [&](size_t row) {
    route_row(op, op.logits + row * op.count, routes + row * op.chosen);
    const NormalisedRow input(op.input + row * op.size, op.size, Norm::kRms, op.epsilon);
    for (int i = 0; i < op.size; i += kLanes) store_some(normalised + row * op.size + i, input.at(i), op.size - i);
  });
  int counts[kMaxExperts] = {}, starts[kMaxExperts];
  for (size_t i = 0; i < pairs; ++i) routes[i].place = counts[routes[i].expert]++;
  for (int expert = 0, start = 0; expert < op.count; start += counts[expert++]) starts[expert] = start;
  for (size_t i = 0; i < pairs; ++i) picks[routes[i].place += starts[routes[i].expert]] = int32_t(i / op.chosen);

  const auto run_expert = [&](int expert, const Pool& threads) {
    Linear up = {}, down = {};
    up.matrix = matrix_of(op.gate_up, expert), down.matrix = matrix_of(op.down, expert);
    up.input = normalised, up.picks = picks + starts[expert], up.rows = down.rows = counts[expert];
    up.inputs = down.outputs = op.size, up.outputs = down.inputs = op.inner;
    up.activation = Activation::kSwiGlu;
    down.input = up.output = inner + size_t(starts[expert]) * op.inner;
    down.output = outputs + size_t(starts[expert]) * op.size;
    Product(up, threads), Product(down, threads);
  };
  const Schedule order(op, counts, pool.threads);
  for (int i = 0; i < order.shared; ++i) run_expert(order.experts[i], pool);
  const int each = (order.count - order.shared) / pool.threads;
  for_each(pool, true, each * pool.threads, [&](int task) {
    // A thread starts on consecutive tasks, so the experts are dealt out like cards.
    run_expert(order.experts[order.shared + task % each * pool.threads + task / each], {run_in_order, nullptr, 1});
  });

  for_each(pool, many, op.rows, [&](size_t row) {
    for (int i = 0; i < op.size; i += kLanes) {
      Lanes sum = splat(0);
      for (const Route* route = routes + row * op.chosen; route < routes + (row + 1) * op.chosen; ++route) {
        sum = fma(splat(route->weight), load_some(outputs + size_t(route->place) * op.size + i, op.size - i), sum);
      }
      store_some(op.output + row * op.size + i, sum + load_some(op.residual + row * op.size + i, op.size - i),
                 op.size - i);
    }
  });
}

}  // namespace foretree::FORETREE_SET
