"""Sets a checkpoint's tensors against those that its config implies. The engine and `check` both ask here."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ..checkpoint import PREPARE, Checkpoint, StoredTensor
from ..errors import SetupError
from ..inputs.vision import VisionProcessor
from .family import Family

_ONE_BY_ONE = 8  # more faults of one kind than this are reported as one
_SAME_CHECKPOINT = "Take config.json and the weights from the same checkpoint."
_ADAPTER = "These weights hold an unmerged adapter. Save it alone, and use `vergence prepare BASE OUT --lora DIR`."


def require_tensors(family: Family, checkpoint: Checkpoint) -> Family:
    """Raises one `SetupError` with every fault. Returns the family fitted to the tensors, with no head held twice."""
    stored = (fitted := family.fitted_to(checkpoint)).stored(checkpoint)
    if misplaced := misplaced_embedding(family, stored):
        raise misplaced
    if faults := [*duplicate_names(family, checkpoint.tensors), *tensor_faults(fitted, stored)]:
        remedies = dict.fromkeys(fault.remedy for fault in faults)
        raise SetupError(" ".join(fault.cause for fault in faults), " ".join(remedies))
    is_copy = family.decoder.tied and family.head in stored and _equal(stored[family.head], stored[family.embedding])
    return replace(fitted, decoder=replace(fitted.decoder, tied=True)) if is_copy else fitted


def _equal(one: StoredTensor, other: StoredTensor) -> bool:
    return one.dtype == other.dtype and one.read().equal(other.read())


def duplicate_names(family: Family, names: Iterable[str]) -> list[SetupError]:
    first: dict[str, str] = {}
    return [
        SetupError(f"{other} and {name} are two names for one tensor.", "Remove one of them.")
        for name in names
        if (other := first.setdefault(family.published(name), name)) != name
    ]


def misplaced_embedding(family: Family, names: Collection[str]) -> SetupError | None:
    """Some savers keep the head of a tied pair, and drop the embedding."""
    if family.decoder.tied and family.head in names and family.embedding not in names:
        return SetupError(f"The tied embedding is stored as {family.head}, not as {family.embedding}.", PREPARE)
    return None


def tensor_faults(
    family: Family, stored: Mapping[str, StoredTensor], unseen: Collection[str] = (), complete: bool = True
) -> list[SetupError]:
    """Of `unseen` tensors only the names are known. Unless the two are `complete`, none counts as missing."""
    wanted, faults = family.sources(), []
    missing = [name for name in wanted if name not in stored and name not in unseen and complete]
    if family.head in missing:
        missing.remove(family.head)
        cause = f"The tensor {family.head} is missing, and config.json does not set tie_word_embeddings."
        remedy = "If the model shares its head with its embedding, set that to true. If not, restore the tensor."
        faults.append(SetupError(cause, remedy))
    # How many blocks such a tower has is known only from those that were seen.
    if isinstance(family.vision, VisionProcessor) and family.tower_from_tensors:
        unseen = [name for name in unseen if not name.startswith(family.vision.names.blocks)]
    extra = [stored[name].name if name in stored else name for name in [*stored, *sorted(unseen)] if name not in wanted]
    packed = [name for name in extra if name.endswith(".qweight")]
    pairs = [(tensor, wanted[name]) for name, tensor in stored.items() if name in wanted]
    shapes = [
        f"{tensor.name} is {list(tensor.shape)}, where config.json implies {list(source.shape)}"
        for tensor, source in pairs
        if tensor.shape != source.shape
    ]
    types = [
        f"{tensor.name} is {tensor.dtype}, not {' or '.join(source.stored_types)}"
        for tensor, source in pairs
        if tensor.dtype not in source.stored_types
    ]
    for kind, tensors, remedy in (
        ("quantized, which only the decoder's layers can be, and only as 'quantization_config' says", packed, ""),
        ("missing", missing, "Download the weights again, and config.json with them."),
        (
            "left over",
            [name for name in extra if name not in packed],
            _ADAPTER * any("lora_" in name for name in extra),
        ),
        ("of the wrong shape", shapes, ""),
        ("of a type that does not fit config.json", types, ""),
    ):
        causes = [f"A tensor is {kind}: {tensor}." for tensor in tensors]
        if len(tensors) > _ONE_BY_ONE:
            causes = [f"{len(tensors):,} tensors are {kind}: {', '.join(tensors[:3])} and {len(tensors) - 3:,} more."]
        faults += [SetupError(cause, remedy or _SAME_CHECKPOINT) for cause in causes]
    return faults
