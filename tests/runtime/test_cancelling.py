"""Cancelling from another thread, and the stream for asyncio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import foretree
from support import PROMPT, random_tokens, watch_passes

OPTIONS = {"max_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 0}


def after_each_pass(model, action):
    watch_passes(model, then=lambda rows: action(len(rows)))


def test_between_prefill_chunks_and_what_was_read_is_kept(model):
    cancel, passes, prompt = threading.Event(), [], random_tokens(280)
    after_each_pass(model, lambda rows: (passes.append(rows), cancel.set()))
    result = model.generate(prompt, cancel=cancel)
    assert (result.tokens, result.finish_reason, passes) == ([], "cancelled", [128])
    assert model.generate(prompt, max_tokens=1).stats.reused_tokens == 128


def test_from_another_thread_it_returns_the_text_so_far(model):
    expected, cancel, reached = model.generate(PROMPT, **OPTIONS), threading.Event(), threading.Semaphore(0)
    passes = []
    after_each_pass(
        model, lambda rows: passes.append(rows) or (len(passes) == 5 and (reached.release(), cancel.wait(30)))
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(model.generate, PROMPT, cancel=cancel, drafter="off", **OPTIONS)
        assert reached.acquire(timeout=30)
        waiting = pool.submit(model.generate, PROMPT, cancel=cancel)
        cancel.set()
        assert (running.result().tokens, running.result().finish_reason) == (expected.tokens[:5], "cancelled")
        assert (waiting.result().tokens, waiting.result().finish_reason) == ([], "cancelled")
    with pytest.raises(foretree.ForetreeError, match=r"threading\.Event"):
        model.generate(PROMPT, cancel=True)


def test_many_async_streams_give_what_each_gives_alone(bundle, model):
    async def read(shared, seed):
        return [token async for chunk in shared.astream(PROMPT, **OPTIONS | {"seed": seed}) for token in chunk.tokens]

    async def together():
        with foretree.load(bundle, max_sequences=8) as shared:
            return await asyncio.gather(*(read(shared, seed) for seed in range(20)))

    assert asyncio.run(together()) == [model.generate(PROMPT, **OPTIONS | {"seed": seed}).tokens for seed in range(20)]


def test_a_cancelled_task_stops_its_work_and_errors_reach_the_reader(model):
    passes, go_on = [], threading.Event()
    after_each_pass(model, lambda rows: passes.append(rows) or (len(passes) == 2 and go_on.wait(30)))

    async def abandon():
        started = asyncio.Event()

        async def read():
            async for _ in model.astream(PROMPT, drafter="off", **OPTIONS):
                started.set()

        task = asyncio.create_task(read())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        go_on.set()
        model.generate(PROMPT, max_tokens=0)  # by now it has left the scheduler
        assert len(passes) <= 2
        late = model.astream(PROMPT)
        model.close()
        with pytest.raises(foretree.ForetreeError, match="closed"):
            await anext(late)

    with pytest.raises(foretree.ForetreeError, match="top_p"):
        model.astream(PROMPT, top_p=3)
    asyncio.run(abandon())
