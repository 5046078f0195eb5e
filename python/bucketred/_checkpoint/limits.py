"""The most that is read of a checkpoint's metadata. `save` writes no more than `load` reads.

Each is far above any real model. Those of the ranks' own messages are in csrc/core/limits.h.
"""

MANIFEST_BYTES = 1 << 24  # It has about 70 for each rank.
INDEX_BYTES = 1 << 32  # It has about 150 for each rectangle of each rank's slice of each tensor.
TAG_BYTES = 1 << 12
SAFETENSORS_INDEX_BYTES = 1 << 28

# Of one tensor, and the same as for the ranks.
DIMENSIONS = 1 << 10
ELEMENTS = 1 << 56
