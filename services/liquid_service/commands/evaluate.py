"""Evaluate the model on a file or a built-in stream, against a single net and River's forest."""

import argparse
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liquid_service.commands._aggregate_options import (
    add_aggregate_options,
    create_aggregates,
    format_entity_suggestion,
    get_label_delay,
    validate_aggregate_options,
)
from liquid_service.commands._input import (
    add_source_options,
    make_number_parser,
    open_source,
    show_progress,
    validate_output_path,
)

if TYPE_CHECKING:
    from liquid_stream import LiquidClassifier
    from liquid_stream.datasets import FileStream, LabelledData, Scenario
    from liquid_stream.decision import DecisionRule
    from liquid_stream.evaluation.comparison import ModelEvaluator
    from liquid_stream.evaluation.label_delay import TimeDelay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser, batch_size=32)
    parser.add_argument("--context", metavar="COLUMN", help="the file's column that changes when a context begins")
    parser.add_argument(
        "--order",
        choices=["auto", "file", "shuffled"],
        default="auto",
        help="the order of a file's rows (default: auto, which shuffles them only if their order reveals the label)",
    )
    parser.add_argument(
        "--model",
        action="append",
        type=str.lower,
        metavar="NAME",
        help="a model to evaluate; repeatable (default: territories). An unknown name lists them all",
    )
    parser.add_argument(
        "--preset",
        type=str.lower,
        choices=["default", "fast"],
        default="default",
        help="with fast, the first model is the fast preset",
    )
    parser.add_argument(
        "--forest-rows",
        type=make_number_parser(0),
        default=50_000,
        metavar="N",
        help="stop River's forest, by far the slowest, after this many rows; 0 excludes it (default: %(default)s)",
    )
    parser.add_argument(
        "--threshold", type=float, metavar="P", help="the minimum probability of a positive prediction (default: 0.5)"
    )
    parser.add_argument("--positive", metavar="LABEL", help="which of two classes is the positive one")
    parser.add_argument("--tell-task", action="store_true", help="give lwf and progressive each test row's context")
    parser.add_argument("--report", type=Path, metavar="OUT.html", help="write a self-contained page with plots")
    parser.add_argument("--save", type=Path, metavar="SNAPSHOT", help="save the first model, for `predict`")
    parser.add_argument("--json", action="store_true", help="print all results as JSON")
    add_aggregate_options(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.settings import parse_encoder_names
    from liquid_stream import LiquidClassifier
    from liquid_stream.datasets import STREAMS, Scenario
    from liquid_stream.datasets.files import is_image_directory
    from liquid_stream.decision import DecisionRule
    from liquid_stream.encoders import ColumnEncoders
    from liquid_stream.evaluation.model_registry import MODEL_SPECS
    from liquid_stream.evaluation.report import render_html_report
    from liquid_stream.evaluation.report.conclusion import build_conclusion
    from liquid_stream.evaluation.report.text import format_text_report

    if unknown_names := set(args.model or ()) - MODEL_SPECS.keys():
        raise ValueError(f"there is no model {min(unknown_names)!r}; choose from {', '.join(MODEL_SPECS)}")
    validate_aggregate_options(args)
    if args.order == "shuffled" and _requires_file_order(args):
        raise ValueError(
            "--order shuffled cannot be combined with --context or --time-field, which need the file's order"
        )
    decision = DecisionRule(args.threshold, positive=args.positive)
    validate_output_path(args.report, args.source)
    validate_output_path(args.save, args.source, args.report)
    encoders = parse_encoder_names(args.encoder)
    if not encoders and args.source not in STREAMS and is_image_directory(Path(args.source)):
        raise ValueError("a directory of images needs an encoder, such as --encoder image=timm/resnet18.a1_in1k")
    source = open_source(args, args.context, encoders=ColumnEncoders(encoders).by_column)
    if args.tell_task and not (args.context or isinstance(source, Scenario)):
        raise ValueError("--tell-task needs --context COLUMN")
    if args.order != "auto" and isinstance(source, Scenario):
        raise ValueError("--order is for files, not for built-in streams")
    evaluators = _create_evaluators(args, source, encoders)
    first_model = evaluators[0].model
    if args.save and not isinstance(first_model, LiquidClassifier):
        raise ValueError(f"--save saves the first --model, and {evaluators[0].name} has no snapshot format")

    diagnosis = {} if isinstance(source, Scenario) else _diagnose_file(args, source)
    is_shuffled = bool(diagnosis and diagnosis["order"]["shuffled"])
    result = _run_comparison(args, source, evaluators, decision, is_shuffled) | diagnosis
    result["conclusion"] = build_conclusion(result)

    text = json.dumps(result) if args.json else format_text_report(result)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    if args.report:
        args.report.write_text(render_html_report(result), encoding="utf-8", errors="replace")
    if args.save:
        first_model.threshold = args.threshold
        first_model.positive = args.positive
        if aggregates := evaluators[0].aggregates:
            aggregates.save(args.save, first_model)
        else:
            first_model.save(args.save)
    return 0


def _requires_file_order(args: argparse.Namespace) -> bool:
    return bool(args.context or args.time_field)


def _diagnose_file(args: argparse.Namespace, stream: FileStream) -> dict[str, Any]:
    """Return the result's `order`, which includes whether to shuffle, and its `leaks`."""
    from liquid_stream.evaluation.diagnostics import diagnose_file

    with show_progress("Checking the labels", len(stream)) as progress:
        diagnosis = diagnose_file(stream, args.seed, progress)
    if args.order == "auto":
        is_shuffled = diagnosis.order.sorted_by is not None and not _requires_file_order(args)
    else:
        is_shuffled = args.order == "shuffled"
    return {
        "order": diagnosis.order._asdict() | {"shuffled": is_shuffled},
        "leaks": [leak._asdict() for leak in diagnosis.select_leaks(is_shuffled)],
    }


def _create_evaluators(
    args: argparse.Namespace, source: FileStream | Scenario, encoders: dict[str, str]
) -> list[ModelEvaluator]:
    """Return evaluators for the selected models, the baselines and, with --label-delay, an undelayed first model."""
    from liquid_stream import LiquidClassifier
    from liquid_stream.datasets import FileStream
    from liquid_stream.evaluation.comparison import ModelEvaluator
    from liquid_stream.evaluation.model_registry import MODEL_SPECS
    from liquid_stream.evaluation.report.formatting import NO_DELAY_MODEL_NAME

    def create_evaluator(name: str, label_delay: int | TimeDelay) -> ModelEvaluator:
        spec = MODEL_SPECS[name]
        model = spec.factory(args.seed)
        if isinstance(model, LiquidClassifier) and isinstance(source, FileStream):
            model = _configure_model_for_file(model, source, encoders)
        return ModelEvaluator(
            name,
            model,
            title=spec.title,
            max_rows=args.forest_rows if name == "forest" else math.inf,
            label_delay=label_delay,
            aggregates=create_aggregates(args, source),
            get_source_row=source.get_file_row_index if isinstance(source, FileStream) else lambda row: row,
        )

    selected_names = ["fast", *(args.model or ())] if args.preset == "fast" else args.model or ["territories"]
    names = [*selected_names, "single"]
    if args.forest_rows:
        names.append("forest")
    evaluators = [create_evaluator(name, get_label_delay(args, source)) for name in dict.fromkeys(names)]
    if args.label_delay:
        undelayed = create_evaluator(names[0], label_delay=0)
        undelayed.name = NO_DELAY_MODEL_NAME
        undelayed.title += ", labels on time"
        evaluators.append(undelayed)
    return evaluators


def _configure_model_for_file(model: LiquidClassifier, stream: FileStream, encoders: dict[str, str]) -> Any:
    """Clone the model with the encoders, the declared column kinds, and the categorical columns of the file scan."""
    columns = dict.fromkeys(stream.category_columns, "category") | stream.declared_kinds
    label_kind = columns.pop(str(stream.label), None)
    classes = stream.classes if label_kind == "exact" else None
    return model.clone({"columns": columns, "classes": classes, "encoders": encoders})


def _run_comparison(
    args: argparse.Namespace,
    source: FileStream | Scenario,
    evaluators: list[ModelEvaluator],
    decision: DecisionRule,
    is_shuffled: bool,
) -> dict[str, Any]:
    """Return the result of `compare_models`, with a description of the source and its columns added."""
    from liquid_stream import LiquidClassifier, warm_up
    from liquid_stream.datasets import Scenario
    from liquid_stream.evaluation.column_importance import ColumnImportance
    from liquid_stream.evaluation.comparison import compare_models
    from liquid_stream.evaluation.entity_detector import EntityDetector

    result: dict[str, Any] = {"source": Path(args.source).name, "batch_size": args.batch_size, "seed": args.seed}
    train_contexts: Iterable[Iterable[LabelledData]]
    entity_detector = EntityDetector({} if isinstance(source, Scenario) or args.entities else source.columns)
    if isinstance(source, Scenario):
        test_contexts = list(source.test)
        train_contexts = (context.batches(args.batch_size) for context in source.train)
        row_count = len(source)
        column_count = source.train[0].raw_features.shape[1]
        boundaries = source.boundaries
    else:
        test_contexts = source.sample_test_contexts(args.seed) if args.context else []
        if test_contexts:
            train_contexts = source.iter_train_contexts(args.batch_size, args.seed)
        elif is_shuffled:
            train_contexts = [source.iter_shuffled_batches(args.batch_size, args.seed)]
        else:
            train_contexts = [entity_detector.observe_batches(source.batches(args.batch_size))]
        row_count = len(source) - sum(map(len, test_contexts))
        column_count = len(source.columns)
        boundaries = True
        result |= {"label": source.label, "notes": source.notes}

    liquid_evaluator = next(evaluator for evaluator in evaluators if isinstance(evaluator.model, LiquidClassifier))
    liquid_evaluator.importance = ColumnImportance(row_count, column_count, args.seed)

    warm_up()
    with show_progress("Learning", row_count) as progress:
        result |= compare_models(
            evaluators,
            train_contexts,
            row_count,
            test_contexts,
            boundaries=boundaries,
            task_at_test=args.tell_task,
            decision=decision,
            progress=progress,
        )
    if suggestion := entity_detector.find_entities():
        result["notes"] = [*result["notes"], format_entity_suggestion(*suggestion)]
    classifier = liquid_evaluator.model
    result["secondary_kinds"] = classifier.secondary_kinds
    result["column_problems"] = [problem._asdict() for problem in classifier.column_problems]
    return result | {"columns": classifier.kinds, "missing": classifier.missing}
