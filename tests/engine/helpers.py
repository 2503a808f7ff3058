import random

import torch
from transformers import ContinuousBatchingConfig

from tests.modeling.tiny import DEVICE, IMAGE, greedy


def small(**changes):
    """An engine that leaves most of the memory to other tests."""
    return ContinuousBatchingConfig(**{"num_blocks": 24, "max_requests_per_batch": 4} | changes)


def prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(1, IMAGE) for _ in range(length)] for length in lengths]


def alone(model, prompt, count, **options):
    """The tokens that `generate` adds to this prompt."""
    ids = torch.tensor([prompt], device=DEVICE)
    return greedy(model, ids, count, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def answers(results):
    return [result.generated_tokens for result in results.values()]


def ask(manager, prompt, count=4, **options):
    result = manager.get_result(manager.add_request(prompt, max_new_tokens=count, **options), timeout=120)
    assert result.error is None
    return result


def assert_all_returned(engine):
    """Once the prefix cache is emptied, every slot and page is free, and only once."""
    scheduler, capacity = engine.loaded.scheduler, engine.capacity
    assert not scheduler.running and not scheduler.waiting
    assert scheduler.pages.available == capacity.pages
    scheduler.clear_cache()
    assert sorted(scheduler.free_slots) == list(range(1, capacity.slots + 1))
    assert sorted(scheduler.pages.free) == list(range(1, capacity.pages + 1))
    assert scheduler.cache._keys == []
