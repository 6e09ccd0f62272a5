"""What the model and the loss were given, in words. People spot there what no rule will."""

from typing import NamedTuple

from hooklog.view.catalog import RunCatalog
from hooklog.view.owners import Fields


class Given(NamedTuple):
    """One watcher's batch statistics, as a titled table."""

    title: str
    rows: list[tuple[str, str]]
    """For each tensor, who was given it as what, and what it held."""


def batches_of(catalog: RunCatalog) -> list[Given]:
    """One for each watcher, of its latest sample."""
    return [
        Given(f"What {prefix.rstrip('.') or 'the model'} and the loss were given at step {step}", list(map(_row, rows)))
        for prefix, (step, rows) in catalog.batches.items()
    ]


def _row(tensor: Fields) -> tuple[str, str]:
    facts = [f"{' × '.join(map(str, tensor['shape'])) or 'one'} {tensor['dtype']}"]
    if "min" in tensor:
        digits = ".3g" if "float" in tensor["dtype"] else ".0f"
        facts.append(f"from {tensor['min']:{digits}} to {tensor['max']:{digits}}")
    if "std" in tensor and "float" in tensor["dtype"]:
        facts.append(f"mean {tensor['mean']:.3g}, std {tensor['std']:.3g}")
    if tensor.get("nonfinite"):
        facts.append(f"{tensor['nonfinite']:,.0f} non-finite")
    if "ignored" in tensor:
        facts.append(f"{tensor['ignored']:.0%} ignored")
    if "commonest" in tensor:
        among = f" of {tensor['classes']:,} classes" if "classes" in tensor else ""
        facts.append(f"the commonest{among} is {tensor['commonest']}, in {tensor['commonest_share']:.0%}")
    name = f"argument {tensor['name']}" if str(tensor["name"]).isdecimal() else tensor["name"]
    return f"{tensor['of']} {name}", ", ".join(facts)
