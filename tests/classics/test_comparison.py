"""The experiment runner, result store and tables of benchmarks/paper, on scikit-learn's digits."""

from dataclasses import replace
from pathlib import Path

from benchmarks.paper import plan
from benchmarks.paper.results import ResultStore
from benchmarks.paper.runner import run_experiment
from benchmarks.paper.tables import write_tables
from liquid_stream.datasets import load_stream

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
DIGITS = replace(
    plan.SPLIT_MNIST, load_scenario=lambda mnist, seed, normalise: load_stream("split-digits", seed=seed), window=3
)
METHODS = {method.name: method for method in plan.get_table_methods(DIGITS)}


def test_task_index_is_passed_only_if_the_method_sets_task_at_test():
    with_task = METHODS["ProgressiveNet with task"]
    without_task = replace(with_task, task_at_test=False)
    assert min(run_experiment(plan.Experiment(DIGITS, with_task, 0), None)["accuracy"]) > 85
    assert min(run_experiment(plan.Experiment(DIGITS, without_task, 0), None)["accuracy"]) < 85


def test_results_persist_until_removed(tmp_path):
    path = tmp_path / "results.json"
    for name in ("default", "k-BAT"):
        ResultStore(path).add_result(plan.Experiment(DIGITS, METHODS[name], 0), {"accuracy": [1.0]})
    ResultStore(path).remove_matching("*/default*")
    assert ResultStore(path).runs == {"split/k-BAT/0": {"accuracy": [1.0]}}


def test_table_row_shows_mean_and_standard_deviation_over_seeds(tmp_path):
    results = ResultStore(tmp_path / "results.json")
    page = tmp_path / "page.md"
    for seed, accuracy in enumerate([[10, 20, 30, 40, 50], [10, 20, 30, 40, 70]]):
        results.add_result(
            plan.Experiment(DIGITS, METHODS["k-BAT"], seed), {"accuracy": accuracy, "seconds": 2, "bytes": 3e6}
        )
    write_tables(results, page)
    contexts = "10.0 ±0.0 | 20.0 ±0.0 | 30.0 ±0.0 | 40.0 ±0.0 | 60.0 ±14.1"
    row = f"| k-BAT | 43.27 ±3.38 | **32.0 ±2.8** | 2 | 32.0 | {contexts} | 2.0 | 3.0 |"
    assert row in page.read_text(encoding="utf-8")


def test_comparison_page_matches_the_recorded_results(tmp_path):
    page = tmp_path / "page.md"
    text = (DOCS_DIRECTORY / "comparison.md").read_text(encoding="utf-8")
    page.write_text(text, encoding="utf-8")
    write_tables(ResultStore(DOCS_DIRECTORY / "comparison" / "results.json"), page)
    assert page.read_text(encoding="utf-8") == text
