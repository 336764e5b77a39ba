"""Sets the stored tensors against the tables that the loader reads, and against config.json's dtype and tied head."""

from dataclasses import replace

from vergence.inspection import Family, duplicate_names, misplaced_embedding, tensor_faults

from .draft import Draft, everywhere
from .findings import counted
from .values import Reader


def untied(draft: Draft) -> dict[str, object]:
    return everywhere(draft.config.values, tie_word_embeddings=False) | {"tie_word_embeddings": False}


def check_weights(draft: Draft, family: Family, may_read: bool) -> Family:
    """Returns the family as the loader will run it. From here on the draft's tensors have their published names."""
    _restore_names(draft, family)
    names = {*family.stored(draft), *_unseen(draft, family)}
    if drafting := [name for name in {*draft.weights, *draft.inventory.unseen} if family.drafts_with(name)]:
        unused = f"{counted(len(drafting), 'tensor')} named {family.drafter}.*"
        draft.add("note", f"Vergence leaves {unused} unused, since it does no multi-token prediction.")
    family = _check_tie(draft, family, names, may_read)
    for fault in tensor_faults(family, family.stored(draft), _unseen(draft, family), draft.inventory.named):
        draft.report(fault)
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
    return {family.published(name) for name in draft.inventory.unseen if family.reads(name)}


def _restore_names(draft: Draft, family: Family) -> None:
    stored, draft.weights = draft.weights, {}
    for fault in duplicate_names(family, stored):
        draft.report(fault)
    for name, weight in stored.items():
        draft.weights.setdefault(family.published(name), weight)
    if renamed := [name for name in stored if family.published(name) != name]:
        example = f"{renamed[0]} for {family.published(renamed[0])}"
        count = counted(len(renamed), "tensor")
        message = f"The names of {count} differ from the published ones ({example}). Vergence reads both."
        draft.mended("note", message, f"Restore the published names of {count}.")


def _check_tie(draft: Draft, declared: Family, names: set[str], may_read: bool) -> Family:
    embedding, head = declared.embedding, declared.head
    if (fault := misplaced_embedding(declared, names)) and head in draft.weights and draft.inventory.named:
        draft.weights[embedding] = draft.weights.pop(head)
        draft.mended("error", fault.cause, f"Store {head} as {embedding}.")
        return declared.fitted_to(draft)
    family = declared.fitted_to(draft)
    if not declared.decoder.tied or head not in names:
        return family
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
