"""The status line."""

from vergence.limits import in_units

from ..host import Host
from .answering import dtypes_of
from .markup import escaped


def status_line(host: Host, served_name: str | None) -> str:
    core, reload = host.core, host.reloading
    memory, scheduler = core.decisions.memory, core.loop.scheduler
    name = served_name if served_name and core.checkpoint.name == host.first_model else core.checkpoint.name
    held = memory.weights + scheduler.pool.size * memory.block_bytes
    facts = [
        core.hardware[0].name,
        f"{core.options.tp} rank{'s' * (core.options.tp > 1)}",
        dtypes_of(core),
        " + ".join(dict.fromkeys(core.loaded[0].attention.values())) + " attention",
        *["deterministic"] * core.options.deterministic,
        *["random weights"] * core.options.random_weights,
        f"weights and cache {in_units(held)} of {in_units(memory.budget)}",
    ]
    state, news = "good", ""
    if reload:
        state, news = "busy", f"Reloading. {reload.activity}{'…' if reload.share is None else f': {reload.share:.0%}'}"
    elif core.loop.trouble:
        state, news = "bad", core.loop.trouble
    spans = "".join(f"<span>{escaped(fact)}</span>" for fact in ([news] if news else facts))
    return f'<h1>Vergence</h1><p class="status {state}" role="status"><strong>{escaped(name)}</strong>{spans}</p>'
