"""Rebuild the paper's Tables 1 and 2 and Figures 2 to 6. An interrupted run resumes where it stopped."""

import argparse
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import liquid_stream
from benchmarks.paper.figures import write_figures
from benchmarks.paper.plan import QUICK_MODE_DIVISOR, iter_experiments
from benchmarks.paper.results import ResultStore
from benchmarks.paper.runner import run_experiment
from benchmarks.paper.tables import write_tables


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument(
        "output", type=Path, metavar="OUT", help="directory for the results and figures; the tables go to OUT.md"
    )
    parser.add_argument("--mnist", type=Path, metavar="DIR", help="directory of MNIST's files (default: download them)")
    parser.add_argument(
        "--quick", action="store_true", help=f"one seed and 1/{QUICK_MODE_DIVISOR} of the rows, into OUT-quick"
    )
    parser.add_argument("--only", default="*", metavar="GLOB", help="run only these stream/method/seed names")
    parser.add_argument("--redo", metavar="GLOB", help="first delete these results, such as '*/default*'")
    args = parser.parse_args(argv)

    output_directory = args.output.resolve()
    if args.quick:
        output_directory = output_directory.with_name(f"{output_directory.name}-quick")
    output_directory.mkdir(parents=True, exist_ok=True)
    results = ResultStore(output_directory / "results.json")
    if args.redo:
        results.remove_matching(args.redo)
    pending = [experiment for experiment in iter_experiments(args.quick) if experiment.name not in results.runs]
    selected = [experiment for experiment in pending if fnmatchcase(experiment.name, args.only)]

    torch.set_flush_denormal(True)  # denormal Adam moments of dead units would slow every step
    liquid_stream.warm_up()
    for number, experiment in enumerate(selected, 1):
        print(f"{number}/{len(selected)} {experiment.name}", flush=True)
        with threadpool_limits(1):
            results.add_result(experiment, run_experiment(experiment, args.mnist))

    write_tables(results, output_directory.with_name(f"{output_directory.name}.md"))
    if len(selected) == len(pending):
        write_figures(results, output_directory)
    else:
        print(f"The figures require {len(pending) - len(selected)} more runs.")


if __name__ == "__main__":
    main()
