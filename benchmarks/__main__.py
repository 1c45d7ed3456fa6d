"""Run asv benchmarks in this environment, and print each value beside its target."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from ._runner import Case, find_cases


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="part of a name, such as Widths (default: all)")
    add("--where", nargs="+", default=[], metavar="PARAM=VALUE", help="such as dim=16 keys=zipf")
    add("--targets", action="store_true", help="only the benchmarks that have a target")
    add("--list", action="store_true", help="print the names and run nothing")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    return parser.parse_args()


def _is_chosen(case: Case, options: argparse.Namespace) -> bool:
    """A ``--where`` for a parameter that the benchmark does not have leaves it in."""
    params = dict(zip(getattr(case.owner, "param_names", ()), map(str, case.params), strict=True))
    conditions = [condition.partition("=") for condition in options.where]
    return (
        any(name in case.name for name in options.names or [""])
        and all(params.get(name, value) == value for name, _, value in conditions)
        and (case.target is not None or not options.targets)
    )


def _run(case: Case) -> dict[str, object]:
    result = {"name": case.name, "unit": case.unit, "target": str(case.target or "")}
    try:
        value = case.run()
    except subprocess.CalledProcessError:
        return result | {"verdict": "FAILED"}
    if isinstance(value, str):
        return result | {"verdict": f"skipped: {value}"}
    return result | {"value": value, "verdict": case.target.verdict(value) if case.target else ""}


def main() -> None:
    options = _parse_options()
    cases = [case for case in find_cases() if _is_chosen(case, options)]
    if not cases:
        sys.exit("No benchmark matches; --list shows the names.")
    if options.list:
        print("\n".join(case.name for case in cases))
        return
    results, width = [], max(len(case.name) for case in cases)
    for case in cases:
        results.append(result := _run(case))
        value = f"{result['value']:9.3f} {case.unit}" if "value" in result else ""
        target = f"({case.target})" if case.target else ""
        parts = case.name.ljust(width), value, target, result["verdict"]
        print("  ".join(filter(None, parts)), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    # A missed target is a finding. Only a benchmark that breaks is an error.
    sys.exit(any(result["verdict"] == "FAILED" for result in results))


if __name__ == "__main__":
    main()
