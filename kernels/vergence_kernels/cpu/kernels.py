"""Every C kernel under one name."""

from .activation import activate as activate
from .matmul import PackedWeight as PackedWeight
from .matmul import arrange as arrange
from .matmul import k_splits as k_splits
from .matmul import library_linear as library_linear
from .matmul import linear as linear
from .matmul import one_split as one_split
from .matmul import padded_rows as padded_rows
from .matmul import room_for_packed as room_for_packed
from .norm import add_norm as add_norm
from .packed_attention import packed_attention as packed_attention
from .paged_attention import paged_attention as paged_attention
from .pick import pick_tokens as pick_tokens
from .rotary import rotate_and_cache as rotate_and_cache
