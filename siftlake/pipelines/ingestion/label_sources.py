"""The label sources of an ingest. They are parsed first, so that invalid ones fail before any image is read."""

from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from siftlake.commands.data import SourceOptions
from siftlake.errors import SiftlakeError
from siftlake.formats.annotation_directory import find_annotations
from siftlake.formats.annotations.schema import ParsedAnnotations
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.codecs.masks.discovery import find_masks
from siftlake.formats.paths.directory_layout import infer_directory_layout
from siftlake.formats.paths.listing import FileListing
from siftlake.formats.s3_staging import stage_annotation_files
from siftlake.formats.tables.sample_table import NoSampleError
from siftlake.pipelines.labels.label_files import get_annotation_root, is_label_table, read_annotation_source
from siftlake.pipelines.labels.label_import import CLASS_DIRECTORIES
from siftlake.pipelines.labels.table_import import TableInput
from siftlake.pipelines.labels.table_inspection import TableInspector, find_candidate_tables, find_conventional_tables
from siftlake.tasks import TAG

NO_LABELS = "none"  # the value of --labels that ignores annotations


@dataclass
class LabelSources:
    annotation_root: Path  # the directory to which each annotation's `file` is relative
    labels_input: TableInput | None = None  # the file, directory or data frame passed as --labels
    labels_path: Path | None = None  # its path, if it is an annotation file or directory
    uses_class_directories: bool = False
    tag_rules: TagRules = field(default_factory=TagRules)
    annotations: list[ParsedAnnotations] = field(default_factory=list)
    tables: list[TableInput] = field(default_factory=list)  # `labels_input`, or the tables that came with the images
    has_geometry_table: bool = False
    unreadable_tables: dict[str, str] = field(default_factory=dict)  # URI -> reason
    unused_tables: list[TableInput] = field(default_factory=list)  # other files that may be label tables

    @property
    def bad_files(self) -> dict[str, str]:
        reasons = {uri: reason for parsed in self.annotations for uri, reason in parsed.unreadable_files.items()}
        return reasons | self.unreadable_tables

    @property
    def has_geometry(self) -> bool:
        """Whether any source has boxes or masks."""
        items = (item for parsed in self.annotations for item in parsed.items)
        return self.has_geometry_table or any(item.shapes or item.mask for item in items)

    @property
    def annotation_location(self) -> Path:
        """The file or directory from which `annotations` were read."""
        return self.labels_path or self.annotation_root

    @classmethod
    def from_listing(cls, directory: str, listing: FileListing, options: SourceOptions) -> "LabelSources":
        """Find and validate the label sources of `directory`, and remove masks and annotation files from `listing`."""
        keyword = options.labels if isinstance(options.labels, str) else None
        sources = cls(Path(directory), uses_class_directories=keyword == CLASS_DIRECTORIES)
        sources.tag_rules = TagRules.from_options(options.task, options.separator, options.blank_is_empty)
        if sources.uses_class_directories and sources.tag_rules.task == TAG:
            raise SiftlakeError("--labels folders gives one class per image. For tags, pass a table with --labels.")
        if options.labels is not None and keyword not in (CLASS_DIRECTORIES, NO_LABELS):
            sources._set_labels_input(TableInput.from_argument(options.labels), options.column)
        found_tables = []
        if keyword != NO_LABELS:
            options.progress("Reading annotations", 0, 0)
            found_tables = sources._read_directory(directory, listing)
        if _has_media(listing):
            sources._validate_tables(listing, found_tables, options.column)
        if options.column is not None and not (sources.tables or sources.unreadable_tables):
            raise SiftlakeError("--column applies only to a label table. Pass the table with --labels FILE.")
        if sources.uses_class_directories and _has_media(listing) and not _count_class_directories(listing):
            raise SiftlakeError(
                "--labels folders needs a subdirectory for each class, and no image is in one. "
                "Split directories, and those with names such as `images`, are not classes."
            )
        return sources

    def suggest_commands(self, source: str, listing: FileListing) -> list[list[str]]:
        """Return the arguments of commands that would probably label the images of `source`."""
        inspector = TableInspector(listing, self.tag_rules)
        commands = [command for table in self.unused_tables if (command := inspector.suggest_command(table))]
        for table in _list_member_tables(listing):
            if command := inspector.suggest_command(table):
                commands.append(["ingest", source, *command[2:]])
        if _count_class_directories(listing) > 1:
            commands.append(["ingest", source, "--labels", CLASS_DIRECTORIES])
        return commands

    def _set_labels_input(self, labels_input: TableInput, column: str | None) -> None:
        self.labels_input = labels_input
        if labels_input.frame or is_label_table(labels_input.path, column):
            self.tables = [labels_input]
        else:
            self.labels_path = labels_input.path

    def _read_directory(self, directory: str, listing: FileListing) -> list[TableInput]:
        """Read the annotations, and return the tables whose names show that they describe the images."""
        with stage_annotation_files(directory, listing) as local_directory:
            consumed_names = self._read_annotations(local_directory, listing)
        for parsed in self.annotations:
            parsed.unreadable_files = {
                uri.replace(str(local_directory), directory, 1): reason
                for uri, reason in parsed.unreadable_files.items()
            }
        if self.labels_input:
            is_in_source = self.labels_input.location.removeprefix(f"{directory}/") in listing.documents
            listing.other_file_count -= is_in_source and bool(self.tables)
            return []
        names = [name for name in listing.documents if name not in consumed_names]

        def create_input(name: str) -> TableInput:
            """`label` finds a file inside a source that is an archive, but not inside a directory's archives."""
            is_in_nested_archive = Path(directory).is_dir() and not Path(directory, name).exists()
            location = str(local_directory / name) if is_in_nested_archive else f"{directory}/{name}"
            return TableInput(local_directory / name, location, is_discovered=True)

        self.unused_tables = list(map(create_input, find_candidate_tables(names)))
        return [*_list_member_tables(listing), *map(create_input, find_conventional_tables(names))]

    def _validate_tables(self, listing: FileListing, found_tables: list[TableInput], column: str | None) -> None:
        """Raise SiftlakeError for an invalid --labels table. An invalid one of `found_tables` becomes a reject."""
        inspector = TableInspector(listing, self.tag_rules)
        if self.labels_input:
            self.has_geometry_table = any(inspector.read_contents(table, column).has_geometry for table in self.tables)
            return
        for table in found_tables:
            try:
                contents = inspector.read_contents(table, column)
            except NoSampleError:
                continue
            except SiftlakeError as error:
                if column is not None:
                    raise
                self.unreadable_tables[table.location] = str(error)
            else:
                if contents.has_labels and self.uses_class_directories:
                    continue
                self.tables.append(table)
                self.has_geometry_table |= contents.has_geometry
            listing.other_file_count -= table.path != listing.member_table

    def _read_annotations(self, local_directory: Path, listing: FileListing) -> set[str]:
        """Return the names of the documents that were read."""
        ignored_masks = []
        if self.labels_path:
            images = listing.files.filter(~pl.col("origin").str.starts_with(f"{self.labels_path}/"))
            self.annotations = read_annotation_source(
                self.labels_path, images.with_columns(id="origin") if len(images) else None
            )
            self.annotation_root = get_annotation_root(self.labels_path)
            ignored_masks = list(find_masks(listing.files, None))  # neither the requested labels nor samples
        else:
            self.annotations = find_annotations(local_directory, listing)
        consumed_uris = {uri for parsed in self.annotations for uri in parsed.consumed_uris}
        is_annotation = pl.col("origin").is_in(consumed_uris) | pl.col("path").is_in(ignored_masks)
        listing.files = listing.files.filter(~is_annotation)
        consumed_names = {name for name in listing.documents if str(local_directory / name) in consumed_uris}
        listing.other_file_count -= len(consumed_names)
        return consumed_names


def get_labels_option(commands: list[list[str]]) -> str | None:
    """Return the value of --labels that is equivalent to the first suggested command that needs no --column."""
    return next((command[-1] for command in commands if "--column" not in command and command[-2] != "ingest"), None)


def _list_member_tables(listing: FileListing) -> list[TableInput]:
    """Return the table of the labels and metadata inside the source's shards, if it has one."""
    path = listing.member_table
    return [TableInput(path, str(path), is_discovered=True)] if path else []


def _has_media(listing: FileListing) -> bool:
    return not (listing.files.is_empty() and listing.videos.is_empty())


def _count_class_directories(listing: FileListing) -> int:
    paths = pl.concat([listing.files["path"], listing.videos["path"]])
    return infer_directory_layout(paths)["class_name"].drop_nulls().n_unique()
