"""The table of commands. It imports none of their options, whose declaration would add half to the time of `--help`."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from siftlake.commands.base import CommandOptions
    from siftlake.commands.definition import Command


@dataclass(frozen=True)
class CommandSpec:
    """One command: its name, its options, and where it is implemented and offered."""

    name: str
    module: str  # below `siftlake`; it defines a function called `name`
    options_name: str  # the module and the name of its options class, below `siftlake.commands`
    summary: str  # its one-line help
    in_jobs: bool = True  # whether a job file may use it as a step
    in_cli: bool = True  # False if its arguments or result are Python objects

    @property
    def cli_name(self) -> str:
        """The command's spelling on the command line."""
        return self.name.replace("_", "-")

    @property
    def options_class(self) -> "type[CommandOptions]":
        module, class_name = self.options_name.split(".")
        options_class: type[CommandOptions] = getattr(import_module(f"siftlake.commands.{module}"), class_name)
        return options_class

    def load_function(self) -> "Command[Any, ..., Any]":
        """Import the implementation, and with it the libraries that it needs."""
        function: Command[Any, ..., Any] = getattr(import_module(f"siftlake.{self.module}"), self.name)
        return function


# In the order of `siftlake --help`.
_SPECS = (
    CommandSpec("run", "pipelines.run", "data.RunOptions", "Ingest, embed, audit, select, train and report."),
    CommandSpec("demo", "pipelines.demo", "data.DemoOptions",
                "Execute `run` on public images of solar cells.", in_jobs=False),
    CommandSpec("ui", "dashboards.server", "maintenance.UiOptions", "Serve the dashboard until Ctrl-C.", in_jobs=False),
    CommandSpec("ingest", "pipelines.ingestion.ingest", "data.IngestOptions",
                "Add images and videos, with their annotations, to the lake."),
    CommandSpec("label", "pipelines.labels.label", "data.LabelOptions",
                "Import labels, tags, boxes or masks for samples in the lake."),
    CommandSpec("annotate", "pipelines.labels.annotate", "data.AnnotateOptions",
                "Store one person's labels, tags, boxes or masks, given as Python objects.",
                in_jobs=False, in_cli=False),
    CommandSpec("classes", "pipelines.labels.classes", "data.ClassesOptions",
                "List the classes, or merge and rename them."),
    CommandSpec("embed", "pipelines.embeddings.embed", "data.EmbedOptions",
                "Compute an embedding for each sample and object that lacks one."),
    CommandSpec("search", "pipelines.embeddings.search", "data.SearchOptions",
                "Find the samples or objects most similar to an image or a text.", in_jobs=False),
    CommandSpec("sql", "pipelines.maintenance.sql", "maintenance.SqlOptions",
                "Query the lake with read-only SQL.", in_jobs=False),
    CommandSpec("subset", "pipelines.maintenance.subset", "versions.SubsetOptions",
                "Save, list or remove named selections, which --subset accepts."),
    CommandSpec("audit", "pipelines.curation.audit", "curation.AuditOptions",
                "Find duplicates, low-quality images, drift, and suspect labels, boxes and masks."),
    CommandSpec("clean", "pipelines.curation.clean", "curation.CleanOptions",
                "Keep suspect labels, boxes and masks out of training, and queue them for review."),
    CommandSpec("split", "pipelines.curation.split", "curation.SplitOptions",
                "Assign stratified, grouped train, val and test splits."),
    CommandSpec("validate", "pipelines.curation.validate", "curation.ValidateOptions",
                "Check the data before training; exit with 1 if a check fails."),
    CommandSpec("report", "pipelines.report", "curation.ReportOptions", "Write the HTML report of a data set."),
    CommandSpec("propose", "pipelines.active.propose", "active.ProposeOptions",
                "Propose outlines for boxes, annotations for video frames, or classes by name."),
    CommandSpec("select", "pipelines.active.select", "active.SelectOptions",
                "Queue the samples most worth labelling next."),
    CommandSpec("skip", "pipelines.active.skip", "active.SkipOptions",
                "Remove samples from the queue, and never pick them again."),
    CommandSpec("outlook", "pipelines.active.outlook", "active.OutlookOptions",
                "Show the learning curve, and the expected gain from more labels."),
    CommandSpec("accept", "pipelines.active.accept", "active.AcceptOptions",
                "Store proposals or confident predictions as labels, marked as the model's."),
    CommandSpec("simulate", "pipelines.active.simulate", "active.SimulateOptions",
                "Simulate the labelling loop on a labelled data set, and plot the labels saved."),
    CommandSpec("pretrain", "pipelines.pretraining.pretrain", "models.PretrainOptions",
                "Train an encoder without labels, and activate it if it scores better."),
    CommandSpec("fill", "pipelines.synthetic.fill", "models.FillOptions",
                "Generate images for rare classes, and use them only if they help."),
    CommandSpec("train", "pipelines.training.train", "models.TrainOptions",
                "Train and score a classifier, a tagger, a segmenter or a detector."),
    CommandSpec("import_predictions", "pipelines.models.importing.import_predictions",
                "models.ImportPredictionsOptions",
                "Store another model's predictions, to evaluate, audit, select and pre-label with."),
    CommandSpec("evaluate", "pipelines.models.evaluate", "models.EvaluateOptions",
                "Score a model and show its worst errors, or compare two models."),
    CommandSpec("predict", "pipelines.models.predict", "models.PredictOptions",
                "Run a model on the lake's samples, or on new images and videos."),
    CommandSpec("study", "pipelines.studies.study", "models.StudyOptions",
                "Measure the effect of wrong labels, of another site, or of synthetic samples."),
    CommandSpec("export", "pipelines.exports.export", "data.ExportOptions",
                "Write labelled samples for training or a labelling tool, or write a model."),
    CommandSpec("torch_dataset", "pipelines.exports.torch_dataset", "data.TorchDatasetOptions",
                "Return samples and their targets as a PyTorch data set.", in_jobs=False, in_cli=False),
    CommandSpec("job", "pipelines.jobs.job", "maintenance.JobOptions", "Run the steps of a job file.", in_jobs=False),
    CommandSpec("history", "pipelines.maintenance.history", "maintenance.HistoryOptions",
                "List the runs that changed the lake.", in_jobs=False),
    CommandSpec("diff", "pipelines.maintenance.diff", "versions.DiffOptions",
                "Show the samples, labels, boxes, masks and splits that changed between two runs.", in_jobs=False),
    CommandSpec("undo", "pipelines.maintenance.undo", "maintenance.UndoOptions",
                "Revert a run; undo the undo to restore it.", in_jobs=False),
    CommandSpec("delete", "pipelines.deletion.delete", "maintenance.DeleteOptions",
                "Permanently remove samples, or a data set, from the lake.", in_jobs=False),
    CommandSpec("check", "pipelines.maintenance.check", "maintenance.CheckOptions",
                "Verify the tables and the originals."),
    CommandSpec("compact", "pipelines.maintenance.compact", "maintenance.CompactOptions",
                "Merge the lake's small files, and reclaim their space."),
)  # fmt: skip
COMMANDS = {spec.name: spec for spec in _SPECS}
