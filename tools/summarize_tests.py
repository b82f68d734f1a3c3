"""Counts the test cases of one `bazel test`, from its build events, and prints the closing line."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def case_outcomes(report: Path) -> Iterator[str]:
    """Yields each case's outcome, and "multi-rank" for each passed case that ran several ranks."""
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            yield "failed"
        elif case.find("skipped") is not None or case.get("status") == "notrun":
            yield "skipped"
        else:
            yield "passed"
            # The helpers that start ranks record this property.
            if case.find("properties/property[@name='multi_rank']") is not None:
                yield "multi-rank"


def count_outcomes(events: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        event = json.loads(line)
        if result := event.get("testResult"):
            own: Counter[str] = Counter()
            for output in result.get("testActionOutput", []):
                if output["name"] == "test.xml":
                    own.update(case_outcomes(Path(unquote(urlparse(output["uri"]).path))))
            if result["status"] != "PASSED":  # A crash leaves no failed case behind.
                own["failed"] = max(own["failed"], 1)
            counts += own
        elif "completed" in event and not event["completed"].get("success"):
            counts["failed"] += 1  # A target that did not build.
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="the file from --build_event_json_file")
    parser.add_argument("--require-multi-rank", action="store_true")
    arguments = parser.parse_args()

    counts = count_outcomes(arguments.events)
    lacks_multi_rank = arguments.require_multi_rank and counts["multi-rank"] == 0
    if lacks_multi_rank:
        print("error: no test ran on more than one rank")
    else:
        print(f"Tests that ran on more than one rank: {counts['multi-rank']}")
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")
    return 1 if counts["failed"] or not counts["passed"] or lacks_multi_rank else 0


if __name__ == "__main__":
    sys.exit(main())
