"""References to lists of sample ids, short enough for a URL.

A reference is either the ids, joined by commas, or `@` and the digest of a list that is stored in the lake's cache.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from siftlake.cache_files import write_atomically
from siftlake.errors import SiftlakeError
from siftlake.lake.store import Lake

MAX_STORED_LISTS = 200
DIGEST_LENGTH = 20


def store_id_list(lake: Lake, sample_ids: Sequence[str]) -> str:
    """Store `sample_ids` and return their reference. Only the newest MAX_STORED_LISTS lists are retained."""
    content = ",".join(sample_ids).encode()
    digest = hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
    try:
        with lake.lock("id lists"):
            with write_atomically(_get_directory(lake) / f"{digest}.txt") as file:
                file.write(content)
            paths = sorted(_get_directory(lake).glob("*.txt"), key=lambda path: path.stat().st_mtime_ns)
            for path in paths[:-MAX_STORED_LISTS]:
                path.unlink()
    except OSError as error:
        raise SiftlakeError(f"The list of samples cannot be stored in the lake's cache: {error.strerror}.") from error
    return f"@{digest}"


def load_id_list(lake: Lake, reference: str) -> list[str]:
    """Return the distinct ids that `reference` names. Raise SiftlakeError if it names a list that is not stored."""
    if reference.startswith("@"):
        path = _get_directory(lake) / f"{reference[1:]}.txt"
        if not (re.fullmatch(f"@[0-9a-f]{{{DIGEST_LENGTH}}}", reference) and path.exists()):
            raise SiftlakeError("The list of samples that this address names is no longer in the lake's cache.")
        reference = path.read_text()
    return list(dict.fromkeys(reference.split(",")))


def _get_directory(lake: Lake) -> Path:
    return lake.root / "cache" / "id-lists"
