"""Self-contained HTML pages, rendered from the Jinja files in `templates/`."""

import base64
from typing import Any

import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.media.mask import get_class_colour


def render_template(template: str, context: dict[str, Any]) -> str:
    """Render the file named `template` with the variables in `context`."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(context, colour_of=get_class_colour)


def encode_jpeg_uri(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def load_thumbnail_uris(snapshot: Snapshot, hashes: set[str]) -> dict[str, str]:
    """Return the thumbnail of each image in `hashes` as a data URI, by content hash."""
    requested = pl.DataFrame({"content_hash": list(hashes)}, {"content_hash": pl.String})
    rows = snapshot.query_frame(
        "SELECT content_hash, jpeg FROM _thumbnails SEMI JOIN requested USING (content_hash)", requested=requested
    )
    return {content_hash: encode_jpeg_uri(jpeg) for content_hash, jpeg in rows.iter_rows()}
