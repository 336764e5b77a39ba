"""Any vision model of transformers' whose language model is one of ours. Its processor and tower make the rows.

Nothing here knows a particular model. What the adapter needs is read from transformers' classes, or found by trial.
"""

import hashlib
import json
import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..checkpoint import COPY, Checkpoint, Fields
from ..errors import SetupError, one_line
from ..inputs.adapted import MOST_HANDED_PIXELS, AdaptedVision, MeasuredTower
from ..inputs.protocol import PixelRange, Size
from ..inputs.text.chat_format import PlaceholderFormat
from ..inputs.text.vocabularies import TOKENIZER_FILES, vocabulary_files
from ..inputs.transformers_processor import TransformersProcessor
from ..models.decoder.spec import DecoderNames, DecoderSpec
from ..models.encoders.transformers_tower import empty_model
from ..models.loading.weights import Source, Table
from . import configs, gemma, qwen3_5
from .adapter_names import StoredNames
from .adapter_trials import ModelTrials, Trial, adds_bos, company
from .family import Architecture, Family
from .text import LANGUAGE_MODELS, LanguageModel

_DECODERS = LANGUAGE_MODELS | {"qwen3_5_text": LanguageModel("Qwen3.5", qwen3_5.language_model)}
_FILES = ("config.json", configs.PROCESSOR_FILE, configs.IMAGE_FILE, configs.VIDEO_FILE, *TOKENIZER_FILES)
_ASPECTS = (1, 4 / 3, 3 / 4, 3 / 2, 2, 1 / 2, 3, 1 / 3, 4, 1 / 4)
_SMALL_PIXELS = 56**2
_HEADROOM = 1.25  # for shapes that were not tried, where the tokens follow the shape
_NOT_WEIGHTS = (r"\.inv_freq$", r"\.position_ids$")
_KEPT_FAMILIES = 2
_described = OrderedDict[bytes, Family]()  # `check`, start-up and the worker each ask, and it takes seconds


def architecture(model_type: Any) -> Architecture | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as classes

    if not isinstance(model_type, str) or model_type not in classes:
        return None
    title = re.sub(r"(For[A-Z].*|Model)$", "", classes[model_type])
    return Architecture(model_type, title, partial(describe, title, True))


def describe(title: str, plain_decoder: bool, checkpoint: Checkpoint) -> Family:
    """Without a `plain_decoder`, our decoder knows what else this model asks of it, such as masks for images."""
    files = sorted({*filter(checkpoint.has, _FILES), *vocabulary_files(checkpoint, "AutoTokenizer")})
    key = hashlib.sha256(
        b"\0".join([title.encode(), *(file.encode() + checkpoint.read(file) for file in files)])
    ).digest()
    if key not in _described:
        with checkpoint.plain_copy(files) as folder, _refusing(checkpoint):
            _described[key] = _describe(title, plain_decoder, str(folder))
        if len(_described) > _KEPT_FAMILIES:
            _described.popitem(last=False)
    return _described[key]


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    import transformers

    about = f"The architecture {checkpoint.config.values['model_type']!r} of {checkpoint.name} is not supported"
    remedy, verbosity = "docs/models.md lists the models that run.", transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its remarks on our trial pictures would only confuse
    try:
        yield
    except SetupError as error:
        if error.cause.endswith("."):  # a whole sentence, about a file
            raise
        raise SetupError(f"{about}: {error.cause}.", error.remedy or remedy) from error
    except Exception as error:  # a model's code may raise anything
        cause = f"transformers cannot set up {checkpoint.name} ({type(error).__name__}: {one_line(error)})."
        raise SetupError(cause, f"If a file is missing or damaged: {COPY[0].lower()}{COPY[1:]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _describe(title: str, plain_decoder: bool, folder: str) -> Family:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    language_model = _language_model(config)
    stored = StoredNames(model := empty_model(config, torch.bfloat16))
    text_only, own = _decoder(title, language_model, model, stored)
    processor = _processor(folder)
    opens_with_bos, (minds_company, why_one_image) = adds_bos(processor), company(processor)

    trials = ModelTrials(config, processor, plain_decoder, text_only.decoder.logit_cap)
    (small, _), (large, is_fixed) = (processor.costliest(_shapes(area)) for area in (_SMALL_PIXELS, MOST_HANDED_PIXELS))
    runs = trials.run(small), trials.run(large)
    placeholders = runs[0].placeholders | runs[1].placeholders
    outlines = [processor.outline(size, True) for size in (small, large)]
    fewest, most = sorted(sum(token in placeholders for token in outline.ids) for outline in outlines)
    token_pixels = max(1, math.prod(outlines[1].shape) // (3 * processor.frames * most))
    side = math.ceil(math.sqrt(fewest * token_pixels * (1 if is_fixed and fewest == most else _HEADROOM)))
    most_pixels = -(-most // fewest) * side**2  # a multiple, as the page's sliders need
    table = _tower_table(stored, own, runs, plain_decoder)
    vision = AdaptedVision(
        config=config,
        weights=table,
        processor=processor,
        placeholders=placeholders,
        spec=MeasuredTower(
            text_only.decoder.width, (fewest, most), (min(peaks := [run.peak_bytes for run in runs]), max(peaks))
        ),
        smallest_view=(side, side),
        own_range=PixelRange(side**2, most_pixels),
        pixels_a_token=token_pixels,
        axes=text_only.decoder.axes,
        minds_company=minds_company,
        why_one_image=why_one_image,
    )
    unread = {name: published for name, published in stored.published.items() if name not in own and name not in table}
    patterns = model._keys_to_ignore_on_load_unexpected or ()  # they are meant only for names that it does not have
    ignored = [pattern for pattern in patterns if not any(re.search(pattern, name) for name in stored.tensors)]
    return replace(
        text_only,
        decoder=_as_called(text_only.decoder, placeholders, runs[0], plain_decoder),
        chat_format=_chat_format(processor, outlines[1].ids, placeholders, opens_with_bos),
        vision=vision,
        buffers="|".join((*_NOT_WEIGHTS, *ignored)),
        unused=text_only.unused | frozenset(unread.values()),
        renamed=stored.as_published,
        notes=_notes(title, vision, [name for name in unread if stored.tensors[name].is_floating_point()]),
    )


def _language_model(config: Any) -> LanguageModel:
    kind = config.get_text_config(decoder=True).model_type
    if config.is_encoder_decoder:
        raise SetupError("its language model reads an encoder by cross-attention")
    if kind not in _DECODERS:
        raise SetupError(f"its language model is {kind!r}, for which the adapter has no decoder")
    return _DECODERS[kind]


def _decoder(title: str, language_model: LanguageModel, model: Any, stored: StoredNames) -> tuple[Family, set[str]]:
    """A family of the decoder alone, and its tensors' names in the model."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    text, body, head = model.config.get_text_config(decoder=True), model.get_decoder(), model.get_output_embeddings()
    if head is None or type(body).__name__ != MODEL_MAPPING_NAMES[text.model_type]:
        raise SetupError(f"its language model, {type(body).__name__}, is not a stock one with a head")
    inside, head_name = (next(name for name, one in model.named_modules() if one is part) for part in (body, head))
    tied = head.weight is model.get_input_embeddings().weight
    spec = language_model.read(
        Fields(json.loads(text.to_json_string(use_diff=False)) | {"tie_word_embeddings": tied}, "config.json")
    )
    names: DecoderNames = replace(
        language_model.names,
        body=stored.of(f"{inside}.norm.weight").removesuffix("norm.weight"),
        head=stored.of(f"{head_name}.weight").removesuffix(".weight"),
    )
    family = Family(title, spec, names, PlaceholderFormat(""), unused=gemma.unused_tensors(spec, names))
    own = {name for name in stored.tensors if name.startswith((f"{inside}.", f"{head_name}."))}
    stored.published |= {name: names.body + name.removeprefix(f"{inside}.") for name in own if name.startswith(inside)}
    known = {*family.sources(), family.head}
    if others := sorted(name for name in own if stored.of(name) not in known):
        raise SetupError(f"its language model has a tensor that the stock one lacks, {others[0]}")
    return family, own


def _processor(folder: str) -> TransformersProcessor:
    """It resizes with Pillow where it can, as our own families do."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise SetupError("its processor has no token that stands for an image")
    pillow = getattr(transformers, f"{type(processor.image_processor).__name__}Pil", None)
    processor.image_processor = pillow.from_pretrained(folder) if pillow else processor.image_processor
    return TransformersProcessor(processor)


def _shapes(area: int) -> list[Size]:
    return [(int(math.sqrt(area * aspect)), int(math.sqrt(area / aspect))) for aspect in _ASPECTS]


def _tower_table(stored: StoredNames, of_decoder: set[str], runs: tuple[Trial, ...], plain_decoder: bool) -> Table:
    """A part that no picture passes, such as an audio encoder, stays on disk. The others are read whole."""
    read = {name for run in runs for name in run.read}
    if plain_decoder and (shared := sorted(read & of_decoder)):  # others are read for the decoder's further inputs
        raise SetupError(f"its tower reads {shared[0]}, which belongs to the language model")
    if whole_numbers := sorted(name for name in read if not stored.tensors[name].is_floating_point()):
        raise SetupError(f"its tower reads stored whole numbers, {whole_numbers[0]}")
    parts, table = set(map(_part, read - of_decoder)), Table()
    for name, tensor in stored.tensors.items():
        is_loose = "." not in name.removeprefix("model.")  # such as a separator, which only some pictures need
        if name not in of_decoder and tensor.is_floating_point() and (is_loose or _part(name) in parts):
            table[name] = [Source(stored.of(name), tuple(tensor.shape), float32=tensor.dtype == torch.float32)]
    return table


def _part(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _as_called(spec: DecoderSpec, placeholders: frozenset[int], trial: Trial, plain_decoder: bool) -> DecoderSpec:
    """It is the model around a decoder that masks images, and caps the logits or leaves that out."""
    if (vectors := spec.per_layer_inputs) and plain_decoder:
        raise SetupError("it does not give its language model the per-layer inputs")
    return replace(
        spec,
        per_layer_inputs=vectors and replace(vectors, placeholders=tuple(sorted(placeholders))),
        two_way_layers=frozenset() if plain_decoder else spec.two_way_layers,
        logit_cap=spec.logit_cap if trial.caps_logits else None,
    )


def _chat_format(
    processor: TransformersProcessor, ids: tuple[int, ...], placeholders: frozenset[int], opens_with_bos: bool
) -> PlaceholderFormat:
    """The added tokens among a picture's `ids`, and the placeholders of other media, stay text where they are typed."""
    added = {number: token.content for number, token in processor.tokenizer.added_tokens_decoder.items()}
    if not placeholders <= added.keys():
        raise SetupError("an image's placeholder is an ordinary token, which a user could type")
    marks = {added[number] for number in set(ids) & added.keys() if added[number].strip()}
    others = {str(getattr(processor.processor, f"{kind}_token", "")) for kind in ("video", "audio")}
    chat_format = PlaceholderFormat(processor.token, reserved=tuple(sorted(marks | (others & set(added.values())))))
    chat_format.config_ids, chat_format.anchor, chat_format.adds_bos = {}, added[min(placeholders)], opens_with_bos
    return chat_format


def _notes(title: str, vision: AdaptedVision, unread: list[str]) -> tuple[str, ...]:
    notes = [f"{title} runs through the adapter: transformers' processor and tower, with our decoder."]
    if vision.spec.tokens[0] == vision.spec.tokens[1]:
        notes.append("Its processor does not go by a picture's size, so a pixel limit cannot lower the cost.")
    if vision.why_one_image:
        notes.append(f"It takes one image in a conversation: {vision.why_one_image}.")
    if unread:
        notes.append(f"Its {', '.join(sorted(set(map(_part, unread))))} will not be loaded.")
    return tuple(notes)


ARCHITECTURES = [
    Architecture(model_type, title, partial(describe, title, False))
    for model_type, title in (("gemma3", "Gemma 3"), ("gemma4", "Gemma 4"))
]
