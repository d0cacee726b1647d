"""Which samples `train` embeds if the data set has no embeddings. Only a linear probe needs them."""

import math

import polars as pl

from siftlake import defaults
from siftlake.budget import TimeBudget
from siftlake.lake.store import Lake
from siftlake.pipelines.embeddings.embed import embed
from siftlake.pipelines.models.architectures import get_architecture
from siftlake.pipelines.training.config import TrainSettings
from siftlake.progress import Progress
from siftlake.ssl.encoder_kinds import detect_encoder_kind
from siftlake.tasks import TASK_SPECS

MAX_POOL_TIME_FRACTION = 0.1  # of the budget, for embedding the unlabelled samples too
MAX_LABELLED_TIME_FRACTION = 0.5  # of the budget; beyond it, a network is trained without a probe
EMBEDDING_SPEEDUP = 2  # of `embed` over an fp32 forward pass, at least
LABELLED_CONDITION = "id IN (SELECT sample_id FROM labels)"


def embed_for_probe(
    lake: Lake, dataset: str, samples: pl.DataFrame, settings: TrainSettings, budget: TimeBudget, progress: Progress
) -> None:
    """Embed all of `samples`, only the labelled ones, or none, whichever `budget` allows."""
    where = None
    is_trainable = detect_encoder_kind(settings.encoder or defaults.ENCODER) == "timm"
    if 0 < budget.seconds < math.inf and is_trainable and not get_architecture(settings.architecture).is_temporal:
        affordable_count = budget.seconds / _estimate_seconds_per_image(lake, settings)
        is_labelled = samples["tagged"] if TASK_SPECS[settings.task].has_tags else samples["label"].is_not_null()
        if is_labelled.sum() > MAX_LABELLED_TIME_FRACTION * affordable_count:
            return
        if (~is_labelled).sum() > MAX_POOL_TIME_FRACTION * affordable_count:
            where = LABELLED_CONDITION
    embed(
        lake,
        dataset=dataset,
        encoder=settings.encoder,
        where=where,
        objects=False,
        device=settings.device,
        progress=progress,
    )


def _estimate_seconds_per_image(lake: Lake, settings: TrainSettings) -> float:
    from siftlake.devices import resolve_device
    from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
    from siftlake.ssl.backbone import Backbone
    from siftlake.training.planning.throughput import measure_embedding_seconds

    backbone = Backbone(resolve_encoder_source(lake, settings.encoder or defaults.ENCODER))
    return measure_embedding_seconds(backbone.to(resolve_device(settings.device))) / EMBEDDING_SPEEDUP
