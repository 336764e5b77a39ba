"""Seeded mixtures of requests."""

from support.requests import ask, noise

WORDS = ["look", "at", "this", "and", "say", "猫", "what", "🙂", "it", "shows"]


def mixed_requests(count, random, images=True, side=170, longest=60):
    """(messages, settings): text and pictures, shared openings, greedy and seeded sampling, penalties."""
    requests = []
    for index in range(count):
        opening = "These requests share their first words. " * random.randrange(2)
        pictures = [
            noise(random.randrange(30, side), random.randrange(30, side), random.randrange(1000))
            for _ in range(random.randrange(3) if images else 0)
        ]
        question = " ".join(random.choices(WORDS, k=random.randrange(1, 12)))
        settings = [
            {"temperature": 0},
            {"temperature": 0.9, "seed": index, "top_k": 40, "top_p": 0.9},
            {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
            {"temperature": 1.2, "seed": index, "presence_penalty": 0.8, "top_k": 0, "top_p": 1, "top_logprobs": 3},
        ][index % 4]
        length = {"max_tokens": random.randrange(longest // 3, longest), "ignore_eos": True}
        requests.append((ask(opening, *pictures, question), settings | length))
    return requests
