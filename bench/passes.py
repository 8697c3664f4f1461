"""The time from load to first token, peak memory, and what a pass costs at each row count."""

import argparse
import resource
import statistics
import time
from pathlib import Path

import foretree
from foretree.bench.timing import time_passes
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.model import internals_of


def print_passes(runner: ModelRunner, cached: int, counts: list[int], repeats: int) -> None:
    times = time_passes(runner, cached, counts, repeats)
    print(f"{runner.spec.source}\n{'rows':>10}" + "".join(f"{count:8}" for count in counts))
    for title, summary in ("best ms", min), ("median ms", statistics.median):
        print(f"{title:>10}" + "".join(f"{1000 * summary(own):8.2f}" for own in times.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--cached", type=int, default=256, help="tokens in the cache")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 8, 12, 16, 128])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    start = time.perf_counter()
    with foretree.load(args.bundle, threads=args.threads, context=args.cached + 128) as model:
        loaded = time.perf_counter()
        stream = model.stream([{"role": "user", "content": "How do tides work?"}], max_tokens=32)
        next(stream)
        print(f"load {loaded - start:.2f} s, first token after {time.perf_counter() - start:.2f} s")
        list(stream)
        runners = internals_of(model).runners.values()
        for runner in runners:
            print_passes(runner, args.cached, args.rows, args.repeats)
        weights = sum(path.stat().st_size for path in args.bundle.glob("cpu/*.weights"))
        cache = sum(runner.kv_cache.bytes for runner in runners)
        rest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - weights - cache
        print(f"peak memory: weights {weights / 1e6:.0f} MB + KV cache {cache / 1e6:.0f} MB + {rest / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
