"""The training engine that pretraining and fine-tuning share: data caching, augmentation and a Lightning loop."""

import os

# On Linux, this makes PyTorch request transparent huge pages, which removes most page faults from a CPU training step.
# PyTorch reads the variable at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
