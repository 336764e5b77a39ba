"""The comparison behind --deterministic."""

from support.requests import Started, arriving_together, run


def results_alone(engine, requests):
    return [run(engine, messages, **settings) for messages, settings in requests]


def differing_requests(engine, requests, expected, chance):
    """Runs them all at once in a random order: on cold caches, then on warm. Returns those whose bits differ."""
    differing = set()
    for _ in range(2):
        order = chance.sample(range(len(requests)), len(requests))
        with arriving_together(engine):
            batch = [(i, Started(engine, requests[i][0], **requests[i][1])) for i in order]
        for index, started in batch:
            (reply, logits), (expected_reply, expected_logits) = started.result(), expected[index]
            same_reply = (reply.token_ids, reply.logprobs) == (expected_reply.token_ids, expected_reply.logprobs)
            if not same_reply or logits.tobytes() != expected_logits.tobytes():
                differing.add(index)
    return sorted(differing)
