"""Writes a report as JUnit XML, the form in which CI services show test results."""

import re
from xml.etree import ElementTree

from moot.testing.evals.results import Report

# XML 1.0 cannot hold these at all, not even as character references.
_ILLEGAL = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def to_junit(report: Report, name: str) -> bytes:
    """A known failure is shown as skipped, so that the file agrees with the exit code."""
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=name, time=f"{report.seconds:.3f}")
    for case in report.cases:
        place = {"classname": name, "file": case.file, "line": str(case.line)}
        seconds = sum(attempt.seconds for attempt in case.attempts)
        test = _add(suite, "testcase", name=case.name, time=f"{seconds:.3f}", **place)
        if case.outcome != "pass":
            tag = "error" if case.outcome == "error" else "failure"
            problems, is_known = case.problems(), case.change == "known"
            _add(test, "skipped" if is_known else tag, "\n".join(problems), message=problems[0])
        _add(test, "system-out", f"{case.passes} of {len(case.attempts)} runs passed")
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, tag in counted.items():
        suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {k: _legal(v) for k, v in attributes.items()})
    element.text = _legal(text)
    return element


def _legal(text: str) -> str:
    return _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], text)
