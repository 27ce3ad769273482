"""The saved results as Markdown tables."""

from statistics import median

import numpy as np


def number(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def spread(values: list[float]) -> str:
    extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + extremes


def markdown(rows: dict[str, dict]) -> str:
    verdicts = ["| Row | Measure | Median (range) | Target | Met |", "|---|---|---|---|---|"]
    figures = ["| Row | Contender | Settings | Median (range) |", "|---|---|---|---|"]
    for row in rows.values():
        for one in row["verdicts"]:
            met = {True: "yes", False: "**no**", None: ""}[one["met"]]
            verdicts.append(_line(row["title"], one["what"], spread(one["values"]), one["target"], met))
        for label, settings in row["settings"].items():
            measured = [f"{name}: {spread(by[label])}" for name, by in row["figures"].items() if label in by]
            figures.append(_line(row["title"], label, _settings(label, settings), "; ".join(measured)))
    machines = dict.fromkeys(row["machine"] for row in rows.values())
    caveats = [f"{row['title']}: {row['caveat']}." for row in rows.values() if row["caveat"]]
    return "\n\n".join(["\n".join(verdicts), "\n".join(figures), *machines, *caveats])


def _settings(label: str, settings: dict) -> str:
    words = [f"workers {settings['workers']}", f"threads {settings['threads'] or 'default'}"]
    words += [f"batch {settings['batch']} in {settings['delay']} ms"] * (settings["batch"] > 1)
    words += [settings["dtype"]] * (settings["dtype"] != "float32") + ["optimize"] * settings["optimize"]
    words += ["fast_queue"] * (settings["fast_queue"] and label.startswith("litserve"))
    words += [f"ranks {settings['ranks']}"] if settings.get("ranks", 1) > 1 else []
    words += [f"replicas {settings['replicas']}"] if settings.get("replicas", 1) > 1 else []
    words += [key for key in ("onnx", "own_server", "continuous", "model_threads") if settings.get(key)]
    return ", ".join(words)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
