"""The headers by which the role of a table's column is recognised. All are compared after `normalise_header`."""

import re

from siftlake.formats.tables.time_columns import TIME_HEADERS

SAMPLE_HEADER = re.compile(
    r"(?:sample|image|img|photo|picture|file|imagefile|imgfile|video|videofile|clip)(?:id|name|path|url|uri)?s?"
    r"|(?:rel|relative|full)?path|ur[il]|fname"
)
GENERIC_KEY_HEADERS = {"id", "name"}  # these name a sample only if no other column does
LABEL_HEADERS = ["label", "labels", "class", "classname", "category", "labelname", "categoryname", "choice"]
TAG_HEADER = "tags"
# These hold the labels only if every other column has a known role.
SECONDARY_LABEL_HEADER = re.compile(
    r".*(?:labels?|class(?:es|ification)?|categor(?:y|ies)|tags?|species|breed|diagnosis|defects?|diseases?|type)"
    r"(?:ids?|names?|index|idx)?|has.+|y|gt|dx|target|truth|groundtruth|answer|annotation|kind|grade|level|state|status"
    r"|quality|condition|result|verdict|outcome|finding|action|activity|gesture|movement|emotion|digit|object|scene"
    r"|pred|predicted|prediction|suggestion|attributeids"
    r"|klasse|kategorie|classe|clase|klasa|cat[eé]gor[ií][ae]|[eé]tiquette|etiqueta|etichetta|r[oó]tulo|etiket"
    r"|класс|метка|категория|标签|標籤|类别|類別|分类|分類|ラベル|クラス|라벨|레이블|클래스"
)
ANNOTATOR_HEADERS = ["annotator", "annotatorid", "labeller", "labeler", "rater"]
# A column that names a split or a directory tells apart samples with the same file name.
DIRECTORY_HEADERS = ("split", "set", "subset", "partition", "dataset", "folder", "directory", "dir")
# These are never taken for labels without --column.
METADATA_HEADER = re.compile(
    rf"{'|'.join(DIRECTORY_HEADERS)}|k?fold|isval(?:id)?|index|unnamed\d+|(?:image|img)?(?:width|height|size)|[wh]"
    r"|captions?|text|prompt|description|comments?|notes?|source|licen[cs]e|author|date|datetime|createdat|updatedat"
    r"|(?:patient|subject|person|study|series|case|group|session|camera|sequence|lesion|slide|annotation)(?:id)?"
    r"|lat|latitude|lon|longitude|md5|sha256|hash"
)
COORDINATE_HEADER = re.compile(r"(?:b?box|roi)?(?:[xy](?:\d|min|max)?|c[xy]|[wh]|width|height|left|top|right|bottom)")
# Beside `sample_id` in Siftlake's own sheets.
DISPLAY_ONLY_HEADERS = ("path", "uri", "labelindoubt", "suggestedlabel", "tagsindoubt", "suggestedtags")


def is_known_header(name: str) -> bool:
    """Return whether the normalised header `name` is that of a sample, label or annotator column."""
    return bool(SAMPLE_HEADER.fullmatch(name)) or name in (*GENERIC_KEY_HEADERS, *LABEL_HEADERS, *ANNOTATOR_HEADERS)


def is_metadata_header(name: str) -> bool:
    """Return whether the normalised header `name` shows that its column holds no classes."""
    is_key = bool(SAMPLE_HEADER.fullmatch(name)) or name == "id"
    return is_key or name in TIME_HEADERS or bool(METADATA_HEADER.fullmatch(name))
