"""The operator for behaviour sequences: ordered lists, such as a history, in another feature's ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import spans
from ctrforge.errors import SettingsError, listing, suggestion
from preprocess.readers.text import MISSING_WORDS
from preprocess.readers.values import MAX_LIST_LENGTH, TEXT, as_lists, bytes_of, flags, in_lists, lengths_of
from preprocess.workflow.columns import Feature
from preprocess.workflow.derived import DatePart
from preprocess.workflow.encoders import Encoder
from preprocess.workflow.operators import CATEGORICAL_OPERATORS, Split

# The most items that a sequence keeps unless its length is given.
DEFAULT_MAX_LENGTH = 50
# Ways to print a list that `as_lists` doesn't know, each with a text that it must contain and its rewriting.
_PRINTED_FORMS = (
    ("\n", r"[\r\n]+", " "),  # numpy wraps a long array
    ("np.", r"np\.[a-z]+[0-9_]*\(([^()]*)\)", r"\1"),  # a list of numpy's scalars
)
# A tuple, or an array as PostgreSQL prints it. With another separator, the brackets may be an item's own.
_COMMA_FORMS = (("(", r"^\(([^()]*)\)$", r"[\1]"), ("{", r"^\{([^{}]*)\}$", r"[\1]"))


@dataclass(frozen=True)
class SequenceOf(Split):
    """Keeps a list's latest items in their order, and gives them the ids of another categorical feature.

    The lists must have their oldest item first. Both features get the other feature's operators, which learn
    from the values of both. Use it as `"history" >> SequenceOf("item")`, with no other operator. Only the
    constructor and `>>` are public.

    Args:
        item: The name of the feature whose ids the items get.
        max_length: The number of latest items to keep. By default, it is the length of the longest list in
            the training data, but at most 50.
        separator: The text between two items, for lists that are stored as text.
    """

    separator: str = field(default="|", kw_only=True)
    item: str
    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None and not 1 <= self.max_length <= MAX_LIST_LENGTH:
            raise self._argument_error(
                f"max_length must be from 1 to {MAX_LIST_LENGTH:,}, not {self.max_length}."
            )

    @property
    def limit(self) -> int:
        """The number of items to which a list is cut."""
        return self.max_length or DEFAULT_MAX_LENGTH

    @property
    def _forms(self) -> tuple[tuple[str, str, str], ...]:
        forms = _PRINTED_FORMS[1:] if "\n" in self.separator else _PRINTED_FORMS
        return forms + _COMMA_FORMS if self.separator == "," else forms

    def plain_text(self, text: str) -> str:
        """Rewrites one printed list in a form that `Split` reads."""
        for sign, pattern, replacement in self._forms:
            if sign in text:
                text = re.sub(pattern, replacement, text)
        return text

    def lists(self, column: pa.Array) -> pa.Array:
        """Converts a raw column to lists, in which a word such as `nan` is a missing item."""
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.type in (TEXT, pa.string()):
            column = column.cast(TEXT)
            content = bytes_of(column)
            for sign, pattern, replacement in self._forms:
                if sign.encode() in content:
                    column = pc.replace_substring_regex(column, pattern, replacement)
        return _with_clean_items(as_lists(column, self.separator))

    def latest(self, lists: pa.Array) -> pa.Array:
        """Cuts each list to its last `limit` items."""
        lengths = lengths_of(lists)
        if lengths.max(initial=0) <= self.limit:
            return lists
        kept = np.minimum(lengths, self.limit)
        return in_lists(lists.flatten().take(spans(lengths.cumsum() - kept, kept)), kept)


def _with_clean_items(lists: pa.Array) -> pa.Array:
    """Trims items that are text, drops the empty ones, and makes the words for a missing value null."""
    items = lists.flatten()
    if pa.types.is_dictionary(items.type):
        items = items.dictionary_decode()
    if items.type not in (TEXT, pa.string()):
        return lists
    items = pc.utf8_trim_whitespace(items.cast(TEXT))
    lengths = lengths_of(lists)
    is_missing = pc.is_in(items, pa.array(MISSING_WORDS, TEXT))
    if is_missing.true_count:
        is_item = ~flags(pc.equal(items, ""))
        items = pc.if_else(is_missing, None, items).filter(is_item)
        lengths = np.bincount(np.repeat(np.arange(len(lists)), lengths)[is_item], minlength=len(lists))
    return in_lists(items, lengths)


def with_item_operators(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """The features, with each sequence's chain continued by the operators of the feature that it names."""
    completed = dict(features)
    for name, feature in features.items():
        if feature.chain and isinstance(sequence := feature.chain[0], SequenceOf):
            item = _item_of(name, sequence.item, features)
            operators = tuple(operator for operator in item.chain if not isinstance(operator, Split))
            if feature.chain[1:] not in ((), operators):
                raise SettingsError(
                    f"the sequence {name!r} gets the operators of {item.name!r}, so it can't have others.",
                    "Put no operator after SequenceOf.",
                )
            completed[name] = replace(feature, chain=(sequence, *operators))
    return completed


def _item_of(name: str, wanted: str, features: Mapping[str, Feature]) -> Feature:
    """The feature whose ids the sequence `name` gets. Raises SettingsError if it has no ids to share."""
    suitable = [each.name for each in features.values() if not _objection(each)]
    if wanted in suitable:
        return features[wanted]
    if wanted in features:
        problem = f"which {_objection(features[wanted])}."
    else:
        problem = f"which is no feature.{suggestion(wanted, suitable)}"
    raise SettingsError(
        f"the sequence {name!r} can't have the ids of {wanted!r}, {problem}",
        f"Choose from {listing(suitable)}." if suitable else "Add the column of items as a categorical one.",
    )


def _objection(item: Feature) -> str | None:
    """Why a sequence can't have this feature's ids, if it can't."""
    if item.chain and isinstance(item.chain[0], SequenceOf):
        return "is a sequence itself"
    if not item.chain or not isinstance(item.chain[-1], CATEGORICAL_OPERATORS):
        return "is not categorical"
    if len(item.inputs) > 1 or isinstance(item.chain[0], DatePart | Encoder):
        return "is a cross, an encoding or a part of a time"
    return None
