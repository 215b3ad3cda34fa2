"""The served cases' results as Markdown."""

from typing import Any

from scripts.benchmarks.report import Results, lead, markdown

_RIVALS = ("vLLM", "other colocated")


def tables(results: Results) -> str:
    parts = [f"{results['machine']}."]
    if results["shrink"] > 1:
        parts.append(f"Clients, requests and tokens are 1/{results['shrink']} of what the rows say.")
    for title, group in results["groups"].items():
        if cases := group["cases"]:
            parts += [f"### {title}", _table(cases), _cpu_share(cases)]
    if results["failures"]:
        parts += ["### Failures", "\n".join(f"- {failure}" for failure in results["failures"])]
    return "\n\n".join(parts) + "\n"


def _table(cases: dict[str, Any]) -> str:
    servers = list(dict.fromkeys(name for outcomes in cases.values() for name in outcomes))
    rivals = [name for name in _RIVALS if name in servers and "colocated" in servers]
    rows = []
    for outcomes in cases.values():
        figures = {name: outcomes.get(name, {}).get("figures", {}) for name in servers}
        runs = ", ".join(str(min(map(len, outcome["runs"].values()), default=0)) for outcome in outcomes.values())
        for row in dict.fromkeys(row for own in figures.values() for row in own):
            leads = [lead(row, figures["colocated"].get(row), figures[rival].get(row)) for rival in rivals]
            rows.append([row, *(own.get(row) for own in figures.values()), *leads, runs])
    return markdown(["Case", *servers, *(f"colocated over {rival}" for rival in rivals), "Runs"], rows)


def _cpu_share(cases: dict[str, Any]) -> str:
    share, case, server = max(
        (outcome["load's CPU share"], case, server)
        for case, outcomes in cases.items()
        for server, outcome in outcomes.items()
    )
    return f"The load used at most {share:.0%} of one core ({case}, {server})."
