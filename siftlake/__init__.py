"""Self-supervised and active learning on a data lake. Every command takes the lake's path or URL first."""

from typing import TYPE_CHECKING, Any

from siftlake.errors import SiftlakeError
from siftlake.telemetry import disable_telemetry
from siftlake.version import VERSION

if TYPE_CHECKING:
    from siftlake.dashboards.server import ui
    from siftlake.pipelines.active.accept import accept
    from siftlake.pipelines.active.outlook import outlook
    from siftlake.pipelines.active.propose import propose
    from siftlake.pipelines.active.select import select
    from siftlake.pipelines.active.simulate import simulate
    from siftlake.pipelines.active.skip import skip
    from siftlake.pipelines.curation.audit import audit
    from siftlake.pipelines.curation.clean import clean
    from siftlake.pipelines.curation.split import split
    from siftlake.pipelines.curation.validate import validate
    from siftlake.pipelines.deletion.delete import delete
    from siftlake.pipelines.demo import demo
    from siftlake.pipelines.embeddings.embed import embed
    from siftlake.pipelines.embeddings.search import search
    from siftlake.pipelines.exports.export import export
    from siftlake.pipelines.exports.torch_dataset import torch_dataset
    from siftlake.pipelines.ingestion.ingest import ingest
    from siftlake.pipelines.jobs.job import job
    from siftlake.pipelines.labels.annotate import annotate
    from siftlake.pipelines.labels.classes import classes
    from siftlake.pipelines.labels.label import label
    from siftlake.pipelines.maintenance.check import check
    from siftlake.pipelines.maintenance.compact import compact
    from siftlake.pipelines.maintenance.diff import diff
    from siftlake.pipelines.maintenance.history import history
    from siftlake.pipelines.maintenance.sql import sql
    from siftlake.pipelines.maintenance.subset import subset
    from siftlake.pipelines.maintenance.undo import undo
    from siftlake.pipelines.models.evaluate import evaluate
    from siftlake.pipelines.models.importing.import_predictions import import_predictions
    from siftlake.pipelines.models.predict import predict
    from siftlake.pipelines.pretraining.pretrain import pretrain
    from siftlake.pipelines.report import report
    from siftlake.pipelines.run import run
    from siftlake.pipelines.studies.study import study
    from siftlake.pipelines.synthetic.fill import fill
    from siftlake.pipelines.training.train import train

disable_telemetry()

__version__ = VERSION
__all__ = [
    "SiftlakeError", "accept", "annotate", "audit", "check", "classes", "clean", "compact", "delete", "demo", "diff",
    "embed", "evaluate", "export", "fill", "history", "import_predictions", "ingest", "job", "label", "outlook",
    "predict", "pretrain", "propose", "report", "run", "search", "select", "simulate", "skip", "split", "sql", "study",
    "subset", "torch_dataset", "train", "ui", "undo", "validate",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import a command's module, and the libraries that it needs, on first use."""
        if name not in __all__:
            raise AttributeError(f"module 'siftlake' has no attribute {name!r}")
        from siftlake.commands.registry import COMMANDS

        return COMMANDS[name].load_function()

    def __dir__() -> list[str]:
        return __all__
