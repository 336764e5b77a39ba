"""Sets the stored tensors against the tables that the loader reads, and against config.json's dtype and tied head."""

import re
from dataclasses import replace

from vergence.errors import SetupError
from vergence.families.family import Family
from vergence.models.decoder.spec import shard
from vergence.models.loading.weights import Source, check_tensors

from .draft import Draft, everywhere
from .findings import counted, some_of
from .values import Reader

_ONE_BY_ONE = 8  # more faults of one kind than this become one finding
_SAME_CHECKPOINT = "Take config.json and the weights from the same checkpoint."


def sources_of(family: Family) -> dict[str, Source]:
    tables = family.tables(shard(family.decoder, 0, 1, False))
    return {source.name: source for table in tables for sources in table.values() for source in sources}


def embedding_and_head(family: Family) -> tuple[str, str]:
    return f"{family.names.body}{family.names.embedding}.weight", f"{family.names.head}.weight"


def untied(draft: Draft) -> dict[str, object]:
    return everywhere(draft.config.values, tie_word_embeddings=False) | {"tie_word_embeddings": False}


def check_weights(draft: Draft, family: Family, may_read: bool) -> Family:
    """Returns the family as the loader will run it. From here on the draft's tensors have their published names."""
    _restore_names(draft, family)
    names = {*family.stored(draft), *_unseen(draft, family)}
    family = _check_tie(draft, family.fitted_to(draft), family.decoder.tied, names, may_read)
    _check_against_tables(draft, family)
    return family


def check_dtype(draft: Draft) -> None:
    if not draft.weights:
        return
    declared, stored = draft.declared_dtype(), draft.stored_dtype()
    if declared is None:
        message = f"config.json names no dtype; the weights are {stored}."
        draft.mend_json("note", message, "config.json", with_dtype(draft, stored), f"Record {stored} in config.json.")
    elif declared != stored:
        message = f"config.json says {declared}, which the model will run in; the weights are stored as {stored}."
        draft.add("note", message, f"To run them as stored, give --dtype {stored}.")


def with_dtype(draft: Draft, dtype: str) -> dict[str, object]:
    """transformers renamed the key in 4.56; a config that has neither name gets both."""
    config = everywhere(draft.config.values, dtype=dtype, torch_dtype=dtype)
    return config if {"dtype", "torch_dtype"} & config.keys() else config | {"dtype": dtype, "torch_dtype": dtype}


def _unseen(draft: Draft, family: Family) -> set[str]:
    return {family.published(name) for name in draft.inventory.unseen if not re.search(family.buffers, name)}


def _restore_names(draft: Draft, family: Family) -> None:
    stored, draft.weights = draft.weights, {}
    for name, weight in stored.items():
        if (other := draft.weights.setdefault(family.published(name), weight)) is not weight:
            draft.add("error", f"{other.stored.name} and {name} are two names for one tensor.", "Remove one of them.")
    if renamed := [name for name in stored if family.published(name) != name]:
        example = f"{renamed[0]} for {family.published(renamed[0])}"
        count = counted(len(renamed), "tensor")
        message = f"The names of {count} differ from the published ones ({example}). Vergence reads both."
        draft.mended("note", message, f"Restore the published names of {count}.")


def _check_tie(draft: Draft, family: Family, declared: bool, names: set[str], may_read: bool) -> Family:
    embedding, head = embedding_and_head(family)
    if not declared or head not in names:
        return family
    if embedding not in names and head in draft.weights and draft.inventory.named:
        draft.weights[embedding] = draft.weights.pop(head)
        message = f"The tied embedding is stored as {head}, not as {embedding}."
        draft.mended("error", message, f"Store {head} as {embedding}.")
        return replace(family, decoder=replace(family.decoder, tied=True))
    odds = f"config.json sets tie_word_embeddings, yet {head} is stored"
    if not (may_read and draft.inventory.whole and embedding in names):
        message = (
            f"{odds}. Vergence uses the stored head. If it was trained, a loader that ties it gives other answers."
        )
    elif Reader().equal(draft.weights[embedding].stored, draft.weights[head].stored):
        draft.add("note", f"{odds}. It equals the embedding, so no harm is done.")
        return family
    else:
        message = f"{odds} and differs from the embedding. Vergence uses it; a loader that ties it gives other answers."
    change = f"Set tie_word_embeddings to false, which keeps {head}."
    draft.mend_json("warning", message, "config.json", untied(draft), change)
    return replace(family, decoder=replace(family.decoder, tied=False))


def _check_against_tables(draft: Draft, family: Family) -> None:
    wanted, stored, unseen = sources_of(family), family.stored(draft), _unseen(draft, family)
    missing = [name for name in wanted if name not in stored and name not in unseen and draft.inventory.named]
    if (head := embedding_and_head(family)[1]) in missing:
        missing.remove(head)
        draft.add(
            "error",
            f"The tensor {head} is missing, and config.json does not set tie_word_embeddings.",
            "If the model shares its head with its embedding, set that to true. If not, restore the tensor.",
        )
    _list(draft, "missing", missing, "Download the weights again, and config.json with them.")

    if family.vision and family.tower_from_tensors:  # how many blocks it has is known only from those that were seen
        unseen = {name for name in unseen if not name.startswith(family.vision.names.blocks)}
    extra = [stored[name].name if name in stored else name for name in [*stored, *sorted(unseen)] if name not in wanted]
    adapter = "These weights hold an unmerged adapter. Save it alone, and use `vergence prepare BASE OUT --lora DIR`."
    _list(draft, "left over", extra, adapter if any("lora_" in name for name in extra) else _SAME_CHECKPOINT)

    present = {name: tensor for name, tensor in stored.items() if name in wanted}
    shapes = [
        f"{tensor.name} is {list(tensor.shape)}, where config.json implies {list(wanted[name].shape)}"
        for name, tensor in present.items()
        if tensor.shape != wanted[name].shape
    ]
    _list(draft, "of the wrong shape", shapes, _SAME_CHECKPOINT)

    types = []
    for name, tensor in present.items():
        try:  # the loader's own rule, with the shape taken as right
            check_tensors([{name: [wanted[name]]}], {name: replace(tensor, shape=wanted[name].shape)})
        except SetupError:
            types.append(f"{tensor.name} is {tensor.dtype}")
    _list(draft, "of a type that does not fit config.json", types, _SAME_CHECKPOINT)


def _list(draft: Draft, fault: str, tensors: list[str], remedy: str) -> None:
    if len(tensors) > _ONE_BY_ONE:
        draft.add("error", f"{len(tensors):,} tensors are {fault}: {some_of(tensors)}.", remedy)
        return
    for tensor in tensors:
        draft.add("error", f"A tensor is {fault}: {tensor}.", remedy)
