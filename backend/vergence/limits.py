"""What one request may bring. docs/limits.md lists these for users."""

MIB, GIB = 2**20, 2**30

IMAGE_BYTES = 128 * MIB
MEDIA_BYTES = {"image": IMAGE_BYTES, "audio": 128 * MIB, "video": 512 * MIB}  # of one item
REQUEST_MEDIA_BYTES = 512 * MIB
IMAGE_PIXELS = 256_000_000  # phones reach 200 megapixels
IMAGE_SIDE = 100_000
IMAGES = 128
DOCUMENT_PAGES = 10_000  # of which one request takes as many as it takes images
PDF_PAGE_SECONDS = 20  # of a core
PDF_PAGE_BYTES = GIB
VIDEOS = 16
VIDEO_PIXELS = 8192 * 4352  # of a frame: 8K
VIDEO_FRAMES = 108_000  # an hour at 30 frames a second
VIDEO_DECODING_SECONDS = 120
SOUNDS = 64
SAMPLE_RATES = range(1000, 384_001)
SPEECH_SECONDS = 600  # of one reply
SPOKEN_REPLIES = 64  # open at once
MESSAGES = 4096
PARTS = 8192
CHARACTERS_PER_TOKEN = 16  # of the context: longer text is refused without being tokenised
STOP_STRINGS = 64
STOP_LENGTH = 1024
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
SCHEMA_CHARACTERS = 200_000  # of a schema as compact JSON; also of a regex, a grammar, or all choices
SCHEMA_FILE_BYTES = 4 * MIB
SCHEMA_DEPTH = 100  # objects and arrays within each other, in the schema's own text
GRAMMAR_SECONDS = 2  # of a CPU, to compile a grammar or a long regex
JSON_INDENT = 20  # spaces or tabs at the start of a line of a JSON reply
DOWNLOAD_SECONDS = 30
REDIRECTS = 5


def in_units(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.{0 if size >= 10 * MIB else 1}f} MiB"
