"""Create and configure the model according to the settings."""

from hashlib import sha256
from pathlib import Path

from liquid_service.errors import NEW_MODEL_HINT, FatalError
from liquid_service.settings import CLASSIFIER_STRUCTURE_SETTINGS, Settings
from liquid_service.state.trainer_state import ModelState
from liquid_stream import Limits, LiquidClassifier, SnapshotError
from liquid_stream.delegation import MECHANISMS, normalize_mechanism_name

_MECHANISMS_BY_NAME = {normalize_mechanism_name(name): mechanism_class for name, mechanism_class in MECHANISMS.items()}


def create_initial_model(settings: Settings) -> tuple[LiquidClassifier, str]:
    """Return the model in `settings.start_from` and that file's digest, or else a new model and an empty digest."""
    path = settings.start_from
    if not path:
        return create_model(settings), ""
    try:
        model = LiquidClassifier.load(path, device=settings.device, encoders=settings.encoder)
    except (OSError, SnapshotError) as error:
        raise FatalError(f"cannot start from {path}: {error}") from None
    for label in model.labels:
        if type(label) not in (bool, int, float, str):
            raise FatalError(f"cannot start from {path}: its label {label!r} is not a JSON string, number or boolean")
    for column in model.kinds:
        if not isinstance(column, str):
            raise FatalError(f"cannot start from {path}: its column name {column!r} is not a string")
    apply_model_settings(model, settings)
    return model, compute_file_digest(path)


def compute_file_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def create_model(settings: Settings) -> LiquidClassifier:
    try:
        mechanism = _MECHANISMS_BY_NAME[settings.mechanism](**settings.mechanism_options)
    except TypeError as error:
        raise ValueError(f"mechanism_options does not fit the mechanism {settings.mechanism}: {error}") from None
    return LiquidClassifier(
        mechanism,
        settings.n_voters,
        settings.hidden,
        limits=_create_limits(settings),
        device=settings.device,
        seed=settings.seed,
        columns=settings.columns,
        encoders=settings.encoder,
        threshold=settings.threshold,
        abstain=settings.abstain,
        positive=settings.positive,
        preset=settings.preset,
    )


def configure_model(model: ModelState, settings: Settings) -> None:
    """Apply the settings to a snapshot's model. For a promoted one, those of the model that it replaced are omitted."""
    if model.promotion:
        settings = settings.omit_model_settings(model.promotion.replaced_columns)
    apply_model_settings(model.classifier, settings)


def apply_model_settings(model: LiquidClassifier, settings: Settings) -> None:
    """Apply the limits, column kinds and decision settings to a loaded model.

    Raise `FatalError` if a setting that cannot change differs from the model's. Apart from the limits, a setting that
    was omitted keeps the model's value.
    """
    saved = model.settings
    saved |= {
        "mechanism": normalize_mechanism_name(saved["mechanism"]["name"]),
        "mechanism_options": {name: saved["mechanism"].get(name) for name in settings.mechanism_options},
        "hidden": tuple(saved["hidden"]),
    }
    for name in CLASSIFIER_STRUCTURE_SETTINGS:
        if name in settings.model_fields_set and getattr(settings, name) != saved[name]:
            raise FatalError(
                f"the setting {name} is {getattr(settings, name)}, but the snapshot was trained with {saved[name]}. "
                f"Restore that value or omit the setting. {NEW_MODEL_HINT}"
            )
    model.limits = _create_limits(settings)
    if "columns" in settings.model_fields_set:
        model.columns = settings.columns
    apply_decision_settings(model, settings)


def apply_decision_settings(model: LiquidClassifier, settings: Settings) -> None:
    for name in {"threshold", "abstain", "positive"} & settings.model_fields_set:
        setattr(model, name, getattr(settings, name))


def _create_limits(settings: Settings) -> Limits:
    return Limits(settings.max_features, settings.max_categories, settings.max_classes)
