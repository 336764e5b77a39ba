"""All that `vergence_ckpt` may use of the engine's inside: the means to read a checkpoint without loading it."""

from vergence_kernels.torch.quantized import Levels

from .checkpoint import (
    CORRECT,
    DOWNLOAD_AGAIN,
    DOWNLOAD_WEIGHTS,
    INDEX,
    PICKLES,
    PREPARE,
    SAFETENSORS,
    SINGLE_FILE,
    STORED_DTYPES,
    Checkpoint,
    Fields,
    StoredTensor,
    json_object,
    read_header,
    stub_fault,
    weight_map,
)
from .errors import one_line
from .families import architecture_of, family_of, own_code_of
from .families.configs import PROCESSOR_FILE, PROCESSOR_SECTIONS
from .families.family import Family
from .families.tensor_check import duplicate_names, misplaced_embedding, tensor_faults
from .generation_config import GENERATION_KEYS, unheeded_settings
from .inputs.text.chat_format import SLOT, ChatFormat
from .inputs.text.messages import MediaPart, Turn
from .inputs.text.template import (
    JINJA_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILE,
    ChatTemplateError,
    find_template,
    load_template,
    tokenizer_template,
)
from .inputs.text.tokenizer import Tokenizer
from .inputs.text.vocabularies import COPY_TOKENIZER, TOKENIZER_FILES, vocabulary_files
from .limits import MIB, in_units
from .models.decoder.spec import shard
from .models.loading.rounding import rounded
from .options import size_in_bytes
from .runtime.memory import Planner
from .sampling import checkpoint_defaults
from .speech.files import CODEC, DECODER, voice_spec
from .startup import select_device

SPEECH_WEIGHTS = [f"{folder}/final.pt" for folder in (DECODER, CODEC)]

__all__ = [
    "COPY_TOKENIZER",
    "CORRECT",
    "DOWNLOAD_AGAIN",
    "DOWNLOAD_WEIGHTS",
    "GENERATION_KEYS",
    "INDEX",
    "JINJA_FILE",
    "MIB",
    "PICKLES",
    "PREPARE",
    "PROCESSOR_FILE",
    "PROCESSOR_SECTIONS",
    "SAFETENSORS",
    "SINGLE_FILE",
    "SLOT",
    "SPEECH_WEIGHTS",
    "STORED_DTYPES",
    "TEMPLATE_FILES",
    "TOKENIZER_FILE",
    "TOKENIZER_FILES",
    "ChatFormat",
    "ChatTemplateError",
    "Checkpoint",
    "Family",
    "Fields",
    "Levels",
    "MediaPart",
    "Planner",
    "StoredTensor",
    "Tokenizer",
    "Turn",
    "architecture_of",
    "checkpoint_defaults",
    "duplicate_names",
    "family_of",
    "find_template",
    "in_units",
    "json_object",
    "load_template",
    "misplaced_embedding",
    "one_line",
    "own_code_of",
    "read_header",
    "rounded",
    "select_device",
    "shard",
    "size_in_bytes",
    "stub_fault",
    "tensor_faults",
    "tokenizer_template",
    "unheeded_settings",
    "vocabulary_files",
    "voice_spec",
    "weight_map",
]
