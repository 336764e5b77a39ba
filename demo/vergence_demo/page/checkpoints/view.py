"""Draws a check's findings and a copy's plan."""

import re

from vergence import limits
from vergence_ckpt import Finding, Plan, Report

from ..markup import banner, escaped, listed

_COLOURS = {"error": "bad", "warning": "warning", "note": ""}


def report_view(report: Report) -> tuple[str, str]:
    """The verdict, and the details."""
    errors = [finding for finding in report.findings if finding.level == "error"]
    name = f"{report.model} ({report.family})" if report.family else report.model
    if errors:
        remedy = " A repaired copy would load." * all(finding.fixable for finding in errors)
        verdict = banner(
            "bad", f"{name} cannot load as it is.{remedy}", f"{len(errors)} error{'s' * (len(errors) > 1)}"
        )
    else:
        verdict = banner("good", f"{name} can load.", "No errors")
    return verdict, findings_list(report.findings)


def plan_view(plan: Plan) -> tuple[str, str]:
    words = f"{limits.in_units(plan.size)} will be written to {plan.target}. {plan.source} stays as it is."
    changes = listed("Changes", plan.changes or ["None: it is a plain, self-contained copy."])
    return banner("", words, "The plan"), changes + listed("What the copy does not mend", list(map(str, plan.unmended)))


def findings_list(findings: list[Finding]) -> str:
    def one(finding: Finding) -> str:
        remedy = " ".join([finding.remedy, *["A repaired copy mends this."] * finding.fixable])
        return (
            f'<div class="banner finding {_COLOURS[finding.level]}"><strong>{finding.level.title()}.</strong> '
            f'{_with_commands(finding.message)}<p class="hint">{_with_commands(remedy)}</p></div>'
        )

    return "".join(map(one, findings))


def _with_commands(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped(words))
