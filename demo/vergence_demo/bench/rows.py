"""The benchmark's rows, in the order in which they are measured and shown."""

from typing import NamedTuple


class Row(NamedTuple):
    title: str  # with fields of the workload
    unit: str
    baseline: str | None = None  # a row that does the same work more simply, which this one is held against


ROWS = {
    "decode": Row("decode, one request", "tok/s"),
    "first_token": Row("first token", "ms"),
    "small_first_token": Row("first token, 448-pixel picture", "ms"),
    "batch": Row("{batch} requests at once, {reply_tokens} tokens each", "s"),
    "long_batch": Row("{long_batch} requests at once, {long_reply_tokens} tokens each", "s"),
    "follow_up": Row("first token of a follow-up", "ms"),
    "prepare": Row("decoding and resizing the file", "ms"),
    "large_first_token": Row("first token, 16,384-token image", "ms"),
    "large_memory": Row("its working memory and own caches", "GiB"),
    "large_pause": Row("longest pause that it causes another reply", "ms"),
    "text": Row("{text_batch} text requests, greedy", "tok/s"),
    "text_top_p": Row("{text_batch} text requests, top-p", "tok/s", "text"),
    "text_penalty": Row("{text_batch} text requests, top-p, top-k and a penalty", "tok/s", "text"),
    "text_logprobs": Row("{text_batch} text requests, five top logprobs", "tok/s", "text"),
    "text_schema": Row("{text_batch} text requests under a JSON Schema", "tok/s", "text"),
    "text_max_length": Row("the same, with strings that run into their maxLength", "tok/s", "text"),
    "text_threads": Row("{text_batch} text requests, a thread each", "tok/s", "text"),
    "wide_text": Row("{wide_batch} text requests, greedy", "tok/s"),
    "wide_top_p": Row("{wide_batch} text requests, top-p", "tok/s", "wide_text"),
    "undrafted": Row("one request for random tokens, no drafts", "tok/s"),
    "predicted": Row("the same with a prediction that is 90% right", "tok/s", "undrafted"),
    "mispredicted": Row("the same with drafts that are never right", "tok/s", "undrafted"),
    "text_undrafted": Row("{text_batch} requests for random tokens, no drafts", "tok/s"),
    "text_mispredicted": Row("the same with drafts that are never right", "tok/s", "text_undrafted"),
    "prepared": Row("{long_batch} prepared pictures, {record_tokens} tokens each", "s"),
    "folder": Row("a batch job on a folder of {long_batch} JPEG files", "s", "prepared"),
    "files": Row("{batch} requests from files, in process", "tok/s"),
    "http": Row("{batch} streaming clients through HTTP", "tok/s", "files"),
    "text_http": Row("{text_batch} top-p text streams through HTTP", "tok/s", "text_top_p"),
    "ready": Row("from the command to ready", "s"),
    "first_start": Row("the same with no compiled kernels", "s"),
}


def share(figure: float, other: float, unit: str) -> float:
    """How much of `other`'s speed `figure` reaches."""
    return figure / other if unit == "tok/s" else other / figure
