"""Draws a batch job: its state, some of its rows, and one item beside its picture."""

from vergence import DOUBTFUL, BatchProgress, Record

from ..findings import Fields
from ..markup import banner, button, escaped, hint, in_page_words
from .reading import Reading

ROWS = 25  # at a time
_LONGEST_IN_A_ROW = 300  # characters of a reply in words


def card(job: Reading, first: int, only_flagged: bool, url: str) -> str:
    """`url` is the job's own."""
    has_ended = job.has_ended  # read first, since this runs on another thread
    records = job.records()
    flagged = [one for one in records if one.error or one.finish_reason == "length" or one.is_below(DOUBTFUL)]
    listed = flagged if only_flagged else records
    buttons = [button("delete", "Delete")] if has_ended else [button("stop", "Stop")]
    buttons = [button("resume", "Go on", primary=True)] * job.can_go_on + buttons
    if records:
        links = {"CSV": f"{url}/records.csv", "JSONL": f"{url}/records.jsonl"}
        buttons += [
            f'<a class="plain" role="button" href="{to}" download>Download {of}</a>' for of, to in links.items()
        ]
        label = "Show all" if only_flagged else f"Show the {len(flagged):,} to check"
        buttons += [button("filter", label)] * bool(flagged or only_flagged)
    return (
        f'<h3 dir="auto">{escaped(job.order.prompt)}</h3>{_state(job, has_ended)}'
        f'<div class="tools">{"".join(buttons)}</div>{_table(listed[first : first + ROWS])}{_pager(first, len(listed))}'
    )


def item(record: Record, picture: str) -> str:
    answer = f'<p class="raw" dir="auto">{escaped(record.text or "")}</p>'
    if record.error:
        answer = banner("bad", in_page_words(record.error), "Failed")
    elif fields := _fields(record):
        answer = fields.table()
    notices = ["It was cut off at the length limit."] * (record.finish_reason == "length") + record.notices
    return f"<div>{picture}</div><div>{answer}{''.join(hint(in_page_words(one)) for one in notices)}</div>"


def _state(job: Reading, has_ended: bool) -> str:
    progress = job.progress
    if not has_ended:
        words = "Stopping…" if job.stopped.is_set() else f"{job.status}…"
        share = progress.finished / progress.total if progress else None
        return banner("busy", f"{words} {progress or ''} {_speed(progress)}".strip(), share=share)
    if job.failure:
        return banner(
            "bad", f"{in_page_words(job.failure)} {progress or ''}", "It could not go on" if progress else "Not started"
        )
    if progress and progress.finished == progress.total:
        return banner("warning" if progress.failed else "good", str(progress), "Finished")
    cause = "It gave way to a change of the model. " * job.gave_way
    return banner("", f"{cause}{progress or ''}", "Stopped")


def _speed(progress: BatchProgress | None) -> str:
    if not (progress and progress.rate and progress.seconds_left):
        return ""
    rate = f"{progress.rate:.1f} a second" if progress.rate >= 1 else f"{60 * progress.rate:.1f} a minute"
    minutes = round(progress.seconds_left / 60)
    return f"{rate}, {f'about {minutes:,} min' if minutes else 'under a minute'} to go."


def _fields(record: Record) -> Fields | None:
    return None if record.json is None else Fields(record.text or "", record.confidence or {})


def _table(records: list[Record]) -> str:
    found = list(map(_fields, records))
    keys = dict.fromkeys(key for one in found if one and isinstance(one.value, dict) for key in one.value)
    rows = []
    for record, fields in zip(records, found, strict=True):
        if fields and keys and isinstance(fields.value, dict):
            cells = "".join(map(fields.cell, keys))
        else:
            cells = f'<td colspan="{len(keys) or 1}">{fields.table() if fields else _words(record)}</td>'
        name = f'<button name="item" value="{escaped(record.id)}">{escaped(record.id)}</button>'
        rows.append(f'<tr class="item"><th scope="row">{name}{hint("Read again" * record.reread)}</th>{cells}</tr>')
    headings = "".join(f'<th scope="col">{escaped(key)}</th>' for key in ("File", *(keys or ["Reply"])))
    return f'<div class="fields"><table><tr>{headings}</tr>{"".join(rows)}</table></div>' if rows else ""


def _words(record: Record) -> str:
    if record.error:
        return f'<span class="problem">{escaped(in_page_words(record.error))}</span>'
    text, cut = record.text or "", '<span class="problem">Cut off: </span>' * (record.finish_reason == "length")
    start = text[:_LONGEST_IN_A_ROW].strip() + "…" * (len(text) > _LONGEST_IN_A_ROW)
    return f'{cut}<span dir="auto">{escaped(start)}</span>'


def _pager(first: int, count: int) -> str:
    steps = [button("turn", "Previous", str(first - ROWS))] * (first > 0)
    steps += [button("turn", "Next", str(first + ROWS))] * (first + ROWS < count)
    rows = hint(f"{first + 1:,} to {min(first + ROWS, count):,} of {count:,}")
    return f'<div class="tools">{rows}{"".join(steps)}</div>' if steps else ""
