"""Random arrivals, cancellations and shared prefixes in tight memory."""

import random

import pytest
from transformers import GenerationConfig

from qwen_gdn.engine.budget import Capacity
from qwen_gdn.engine.request import Request
from qwen_gdn.engine.scheduler import Scheduler
from qwen_gdn.kernels.descriptors import PAGE_TOKENS
from tests.engine.helpers import alone, answers, assert_all_returned, prompts, small
from tests.modeling.tiny import make_pair


def random_prompt(generator, stems):
    """A part of an earlier sequence and a few more tokens, or that sequence again."""
    stem = generator.choice(stems)
    cut = generator.choice([len(stem), len(stem), generator.randrange(len(stem)), 250, 256])
    return stem[:cut] + prompts(generator.choice([0, 1, 5, 40]), seed=generator.random())[0] or [1]


@pytest.mark.parametrize(
    ("step", "seed"),
    [
        ("layers", 0),
        ("modules", 1),
        *(pytest.param("layers", seed, marks=pytest.mark.full) for seed in range(2, 5)),
        *(pytest.param("fused", seed, marks=pytest.mark.gpu) for seed in range(5, 8)),
    ],
    indirect=["step"],
)
def test_each_request_gets_the_tokens_that_it_gets_alone(step, seed):
    (ours, stock), generator = make_pair(), random.Random(seed)
    options = small(num_blocks=4, max_requests_per_batch=5, max_batch_tokens=generator.choice([100, 300]))
    manager = ours.init_continuous_batching(GenerationConfig(eos_token_id=[3, 4]), options)
    engine, stems, made = manager.engine, prompts(245, 250, 505, seed=seed), {}
    while len(made) < 24 or engine.busy:
        if len(made) < 24 and generator.random() < 0.3:
            settings = {"max_new_tokens": generator.randint(1, 20), "repetition_penalty": generator.choice([1.0, 1.3])}
            if generator.random() < 0.4:
                settings |= {"temperature": 0.8, "top_k": 20, "seed": len(made)}
            (request,) = manager._factory.make("", random_prompt(generator, stems)[:700], settings, False, False)
            made[request] = settings
            engine.add(request)
        if made and generator.random() < 0.05:
            engine.finish(generator.choice(list(made)[-6:]), "cancelled")
        stems += [request.tokens for request in engine.step()]
    assert engine.loaded.scheduler.preemptions and any(request.cached_tokens for request in made)
    assert_all_returned(engine)
    manager.start()
    for request, settings in made.items():
        if "seed" in settings:
            with manager.pause():  # which empties the prefix cache
                name = manager.add_request(request.prompt, **settings)
            want = manager.get_result(name).generated_tokens
        else:
            count, penalty = settings.values()
            want = alone(stock, request.prompt, count, repetition_penalty=penalty, eos_token_id=[3, 4])
        got = request.output().generated_tokens
        assert got == (want[: len(got)] if request.finish_reason == "cancelled" else want)
    manager.stop()


def test_running_out_of_pages_preempts():
    (ours, stock), inputs = make_pair(), prompts(250, 251, 252)
    results = ours.generate_batch(inputs, None, small(num_blocks=3), max_new_tokens=12)
    assert answers(results) == [alone(stock, prompt, 12) for prompt in inputs]


class Memory:
    """Slots and pages that hold the tokens themselves, so that the scheduler can run thousands of steps."""

    def __init__(self):
        self.states, self.pages = {}, {}

    def clear_state(self, slot):
        self.states[slot] = ()

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def copy_page(self, source, target):
        self.pages[target] = list(self.pages[source])

    def compute(self, request, start, stop):
        assert request.slot and all(request.pages)
        for place in range(start, stop):
            page = self.pages.setdefault(request.pages[place // PAGE_TOKENS], [None] * PAGE_TOKENS)
            page[place % PAGE_TOKENS] = request.tokens[place]
        self.states[request.slot] += tuple(request.tokens[start:stop])
        keys = [token for page in request.pages for token in self.pages.get(page, ())]
        assert keys[:stop] == list(self.states[request.slot]) == request.tokens[:stop]


@pytest.mark.parametrize("seed", range(12))
def test_no_request_sees_the_memory_of_another(seed):
    generator, memory = random.Random(seed), Memory()
    rows, pages = generator.randint(1, 8), generator.randint(4, 14)
    capacity = Capacity(rows, rows + generator.randint(0, 6), pages, 4 * PAGE_TOKENS, generator.choice([37, 256, 2048]))
    scheduler, stems, left = Scheduler(capacity, memory, True, seed % 3 > 0), prompts(40, 250, 500, 760, seed=seed), 80
    for _ in range(20_000):
        while left and generator.random() < 0.2:
            prompt = random_prompt(generator, stems)[:900]
            scheduler.add(Request("", prompt, len(prompt) + generator.randint(1, 40)))
            left -= 1
        if not (left or scheduler.running or scheduler.waiting):
            break
        if generator.random() < 0.02 and (alive := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(generator.choice(alive))
        if generator.random() < 0.005:
            scheduler.clear_cache()
        if scheduler.prefill_is_due and (chunks := scheduler.next_prefill()):
            assert sum(chunk.stop - chunk.start for chunk in chunks) <= capacity.chunk_tokens
            for request, start, stop, _ in chunks:
                assert start < stop
                memory.compute(request, start, stop)
            scheduler.after_prefill(chunks)
            sampled = [chunk.request for chunk in chunks if chunk.samples]
        else:
            sampled = scheduler.next_decode()
            for request in sampled:
                memory.compute(request, request.computed, request.computed + 1)
            scheduler.after_decode(sampled)
        for request in sampled:
            if request.add_token(generator.randrange(100), 0.0):
                scheduler.remove(request)
                stems.append(request.tokens)
    assert not (left or scheduler.running or scheduler.waiting)
    scheduler.clear_cache()
    assert sorted(scheduler.free_slots) == list(range(1, capacity.slots + 1))
    assert sorted(scheduler.pages.free) == list(range(1, pages + 1))
