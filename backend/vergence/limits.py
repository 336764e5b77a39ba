"""What one request may bring. docs/limits.md lists these for users."""

MIB, GIB = 2**20, 2**30

IMAGE_BYTES = 128 * MIB
REQUEST_IMAGE_BYTES = 512 * MIB
IMAGE_PIXELS = 256_000_000  # phones reach 200 megapixels
IMAGE_SIDE = 100_000
IMAGES = 128
MESSAGES = 4096
PARTS = 8192
CHARACTERS_PER_TOKEN = 16  # of the context: longer text is refused without being tokenised
STOP_STRINGS = 64
STOP_LENGTH = 1024
TOP_LOGPROBS = 20
QUEUED_PIXEL_BYTES = 4 * GIB  # prepared pictures of all open requests together
DOWNLOAD_SECONDS = 30
REDIRECTS = 5


def in_units(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.{0 if size >= 10 * MIB else 1}f} MiB"
