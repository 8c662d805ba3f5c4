"""The JSON schemas of requests and responses, from which the decoder and the OpenAPI document are generated."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from liquid_service.messages.message_types import Id, Label, Weight

Row = dict[str, Any]


class PredictRequest(Struct, forbid_unknown_fields=True):
    """Rows as `X`, or one row as `x`."""

    X: list[Row] | None = None
    x: Row | None = None
    ids: list[Id] | Id | None = None
    y: Annotated[list[Label] | Label | None, Meta(description="Ignored.")] = None
    threshold: Annotated[float, Meta(ge=0, le=1, description="Overrides the setting.")] | None = None
    abstain: Annotated[float, Meta(ge=0, le=1, description="Overrides the setting.")] | None = None
    reasons: Annotated[int, Meta(ge=0, description="The number of columns to report for each row.")] | bool = 0
    worth_labelling: Annotated[int, Meta(ge=0, description="The number of rows to select for labelling.")] = 0


class LabelledRows(Struct, forbid_unknown_fields=True):
    """Rows as `X` with a list of labels, or one row as `x` with its label.

    `w` holds sample weights. With `observe`, the rows update the choice of experts but train no voter.
    """

    y: list[Label] | Label
    X: list[Row] | None = None
    x: Row | None = None
    w: list[Weight] | Weight | None = None
    observe: bool = False


class LabelledIds(Struct, forbid_unknown_fields=True):
    """Labels for rows that were served earlier with these `ids`."""

    ids: list[Id] | Id
    y: list[Label] | Label
    w: list[Weight] | Weight | None = None
    observe: bool = False
    keys: Annotated[list[Id] | Id | None, Meta(description="With key_field, needed if keys share an id.")] = None


class ServedRows(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Served rows and their predictions, which the service writes to the log to join them with later labels."""

    X: list[Row]
    ids: list[Id]
    served: list[Label | None]
    vectors: dict[bytes, bytes] | None = None


class Reason(Struct):
    """The contribution of a column's value to the log odds of the prediction."""

    column: str
    push: float


class PredictResponse(Struct):
    """One entry per row. `probabilities` has a column for each of `labels`; `experts` maps voters to shares."""

    predictions: list[Label | None]
    labels: list[Label]
    probabilities: list[list[float]]
    experts: list[dict[int, float]]
    novelty: list[float | None]
    model_version: int
    ids: list[Id] | UnsetType = UNSET
    reasons: list[list[Reason]] | UnsetType = UNSET
    worth_labelling: list[int] | UnsetType = UNSET


class Prediction(Struct):
    """The prediction for one event, with the topic, partition and offset of its record."""

    id: str
    prediction: Label | None
    labels: list[Label]
    probabilities: list[float]
    novelty: float | None
    model_version: int
    topic: str
    partition: int
    offset: int
