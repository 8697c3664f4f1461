// Prints what the planner takes passes of 1 to 4 rows to cost, after the given ones: latency BUNDLE < ROWS SECONDS ...
#include "decoding/latency.h"

#include <iostream>

using namespace foretree::native;

int main(int, char** arguments) {
  const Bundle bundle(arguments[1]);
  Latency latency(Engine(bundle, 1, false), Spec(bundle.manifest.at("target")));
  int rows;
  for (double seconds; std::cin >> rows >> seconds;) latency.observe(rows, rows, 0, seconds);
  for (rows = 1; rows <= 4; ++rows) std::cout << latency.hoped_seconds(rows, 0) << "\n";
}
