"""The status line."""

from vergence.limits import in_units

from ..host import Host
from .answering import dtypes_of
from .markup import escaped


def status_line(host: Host, served_name: str | None) -> str:
    engine, reload = host.engine, host.reloading
    memory, scheduler = engine.decisions.memory, engine.loop.scheduler
    name = served_name if served_name and engine.checkpoint.name == host.first_model else engine.checkpoint.name
    held = memory.weights + scheduler.pool.size * memory.block_bytes
    facts = [
        engine.hardware[0].name,
        f"{engine.options.tp} rank{'s' * (engine.options.tp > 1)}",
        dtypes_of(engine),
        " + ".join(dict.fromkeys(engine.loaded[0].attention.values())) + " attention",
        *["deterministic"] * engine.options.deterministic,
        *["random weights"] * engine.options.random_weights,
        f"weights and cache {in_units(held)} of {in_units(memory.budget)}",
    ]
    state, news = "good", ""
    if reload:
        state, news = "busy", f"Reloading. {reload.activity}{'…' if reload.share is None else f': {reload.share:.0%}'}"
    elif engine.loop.trouble:
        state, news = "bad", engine.loop.trouble
    spans = "".join(f"<span>{escaped(fact)}</span>" for fact in ([news] if news else facts))
    return f'<h1>Vergence</h1><p class="status {state}" role="status"><strong>{escaped(name)}</strong>{spans}</p>'
