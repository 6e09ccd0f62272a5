"""What a page holds of a run: the answers that the tab would ask its server for. embedded.js reads them back."""

import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hooklog.schema import tags
from hooklog.schema.names import printable
from hooklog.view.dashboard import answers
from hooklog.view.dashboard.evidence import evidence_for
from hooklog.view.events import StoredRun, buckets_of
from hooklog.view.page.grids import PackedGrids, pack_grids

# Base64 adds a third to this, and the script and style about 0.12 MB. That keeps a page under 5 MB.
_MOST_BYTES = 3_500_000
_HISTOGRAM_BYTES = 700_000
_HISTOGRAM_STEPS = 24
# The stretches of a loss, those that all other curves share, and the fewest of one.
_LOSS_PLACES, _OTHER_PLACES, _LEAST_PLACES = 4000, 6000, 50
# A ranking reads every series, so a large model has them for few steps.
_SERIES_RANKED, _LEAST_RANKINGS, _MOST_RANKINGS = 30_000, 8, 200
_SPIKES = 4


def name_of(run: StoredRun) -> str:
    """Not its whole path, which is of no use to whoever is sent the page."""
    return printable(os.path.basename(os.path.abspath(run.path)))


def contents_of(run: StoredRun, step: int | None) -> bytes:
    """The length of a JSON header, the header and the grids, compressed."""
    catalog = run.catalog
    evidence = [(finding, evidence_for(run, finding)) for finding in catalog.findings]
    marked = [*([] if step is None else [step]), *(finding.step for finding in catalog.findings), *_spikes(run)]
    most = min(_MOST_RANKINGS, max(_LEAST_RANKINGS, _SERIES_RANKED // max(1, len(catalog.owned))))
    ranked = dict.fromkeys(marked[:most] + (run.steps if len(run.steps) <= most else []))
    changes = {at: answers.of_changes(run, at) for at in ranked}
    grids = pack_grids(run, marked)

    first = [cell.name or finding.layer for finding, cell in evidence]
    for found in (changes[at] for at in marked[:most]):
        first += [change["name"] for change in (found["origin"], *found["ranked"][:2]) if change]
    histograms, histogram_note = _histograms(run, first + grids.far_off, marked)
    curves, curve_note = _curves(run)
    header: dict[str, Any] = {
        "runs": answers.of_runs([name_of(run)]),
        "run": {"stamp": "", **answers.of_run(run)},
        "step": step,
        "overview": curves,
        "evidence": [[finding.kind, finding.layer, cell._asdict()] for finding, cell in evidence],
        "changes": list(changes.items()),
        "histograms": list(histograms.items()),
    }
    return _fitted(header, grids, [histogram_note, curve_note])


def _fitted(header: dict[str, Any], grids: PackedGrids, notes: list[str]) -> bytes:
    """The grids get the room that all else leaves."""
    columns = grids.columns_to_try(_MOST_BYTES)
    while True:
        header["grids"], cells, note = grids.with_at_most(columns)
        thinned = "; ".join(filter(None, [note, *notes]))
        header["run"]["caveat"] = thinned and f"To stay small, this file holds {thinned}."
        # NaN and the infinities are no JSON, and travel as strings.
        fields = json.loads(json.dumps(header), parse_constant=str)
        head = json.dumps(fields, separators=(",", ":")).encode()
        contents = zlib.compress(len(head).to_bytes(4, "little") + head + cells)
        if len(contents) <= _MOST_BYTES or columns <= grids.LEAST_COLUMNS:
            return contents
        fixed = len(zlib.compress(head))
        share = (_MOST_BYTES - fixed) / max(1, len(contents) - fixed)
        columns = max(grids.LEAST_COLUMNS, int(0.97 * share * columns))


def _spikes(run: StoredRun) -> list[int]:
    """The steps at which the loss rose most, or turned non-finite."""
    found: list[int] = []
    for steps, values in run.points(run.catalog.losses()).values():
        with np.errstate(invalid="ignore"):
            rises = np.where(np.isfinite(values[:-1]), np.nan_to_num(np.diff(values), nan=np.inf), 0)
        found += [int(steps[at + 1]) for at in np.argsort(-rises)[:_SPIKES] if rises[at] > 0]
    return found


def _curves(run: StoredRun) -> tuple[list[list[Any]], str]:
    found, curves, is_thinned = run.points(run.catalog.curves), [], False
    for tag, whole in found.items():
        places = _LOSS_PLACES if tag in run.catalog.losses() else max(_LEAST_PLACES, _OTHER_PLACES // len(found))
        steps, values = answers.extremes(whole, places)
        is_thinned |= len(steps) < len(whole[0])
        curves.append([tag, {"steps": steps.tolist(), "values": _rounded(values, 5)}])
    return curves, "the lowest and highest points of each stretch of a long curve" * is_thinned


def _histograms(run: StoredRun, first: list[str], marked: list[int]) -> tuple[dict[str, Any], str]:
    """The histograms of as many layers as there is room for, starting with those in `first`."""
    catalog, room = run.catalog, _HISTOGRAM_BYTES
    by_layer: dict[str, list[str]] = {}
    for metric in (metric for metric in catalog.metrics.values() if metric.kind == "histogram"):
        for name in catalog.rows(metric):
            by_layer.setdefault(catalog.parts(metric)[name].layer, []).append(tags.tag(metric.name, name))
    first = [catalog.parameters[name].layer if name in catalog.parameters else name for name in first]
    kept: dict[str, Any] = {}
    layers, is_thinned = 0, False
    for layer in dict.fromkeys([*(name for name in first if name in by_layer), *_spread(list(by_layer))]):
        if room <= 0:
            break
        layers += 1
        for tag in by_layer[layer]:
            series = run.histograms[tag]
            last = len(series.steps) - 1
            at_marks = np.searchsorted(series.steps, marked[:_HISTOGRAM_STEPS]).clip(max=last)
            places = np.unique([*np.linspace(0, last, _HISTOGRAM_STEPS).round(), *at_marks]).astype(int)
            buckets = [buckets_of(series.values[at]) for at in places]
            kept[tag] = {
                "steps": [series.steps[at] for at in places],
                "edges": [_rounded([*rows[:, 0], *rows[-1:, 1]], 6) for rows in buckets],
                "counts": [_rounded(rows[:, 2], 4) for rows in buckets],
            }
            room -= len(zlib.compress(json.dumps(kept[tag]).encode()))
            is_thinned |= len(places) <= last
    which = f" of {layers:,} of {len(by_layer):,} layers, the troubled ones first" * (layers < len(by_layer))
    when = f"{',' * bool(which)} at about {_HISTOGRAM_STEPS} steps" * is_thinned
    return kept, f"the histograms{which}{when}" if which or when else ""


def _spread(names: list[str]) -> Iterator[str]:
    """Both ends, and then ever finer steps, so that any number of them covers the model's depth. Names repeat."""
    yield from names[-1:]
    for power in reversed(range(len(names).bit_length())):
        yield from names[:: 2**power]


def _rounded(values: Any, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]
