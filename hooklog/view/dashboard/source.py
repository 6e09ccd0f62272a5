"""Reads hooklog runs through TensorBoard's data provider, whichever loader stands behind it."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.data.provider import RunTagFilter

from hooklog.errors import RunError
from hooklog.schema import documents, tags
from hooklog.view.catalog import RunCatalog
from hooklog.view.dashboard.bulk import read_in_bulk
from hooklog.view.dashboard.on_disk import MOST_VALUES, LogDir, Window, read_around_copies, whole_curve, window
from hooklog.view.dashboard.resumes import Resume, Stamp, Timed, abandoned, find_resumes, not_replaced
from hooklog.view.figures import NO_POINTS, Figures, Mask, Points, Steps, Values
from hooklog.view.folders import StoredFile
from hooklog.view.owners import Fields, Owner, Owners, prefix_of_document

# What TensorBoard keeps of a scalar unless told otherwise, and the most that the tab asks for.
_DEFAULT_POINTS, _MOST_POINTS = 1000, 2000
_MOST_HISTOGRAMS = 500
# The latest text of a tag is always among those returned. Earlier ones matter only after a resume.
_MOST_TEXTS = 100
# The provider makes an object of each point, and a million alive at once keep the garbage collector busy.
_TAGS_AT_ONCE = 25

# A resume may skip a stretch of steps, or two. More gaps than that are TensorBoard's doing.
_LEAST_GAPS = 3

_MOST_LISTED = 8
_listed: dict[tuple[str, str], "LoadedRun"] = {}

_Text = tuple[str, Fields, Stamp]


def points_kept(samples_per_plugin: dict[str, int]) -> int:
    """How many points of one scalar reach the tab. In TensorBoard's flag, 0 means all."""
    return min(samples_per_plugin.get("scalars", _DEFAULT_POINTS) or _MOST_POINTS, _MOST_POINTS)


class BoardData:
    """The data that one request may see."""

    def __init__(self, provider: Any, context: Any, experiment: str, points: int, log_dir: LogDir) -> None:
        self._provider = provider
        self._context = context
        self._experiment = experiment
        self._log_dir = log_dir
        self.points = points

    def runs(self) -> list[str]:
        """The hooklog runs, from the one started last."""
        started = {
            run: max(series.max_wall_time or 0 for tag, series in texts.items() if _is_format(tag))
            for run, texts in self._call("list_tensors", "text").items()
            # TensorBoard may go on listing a run whose files have been deleted.
            if any(map(_is_format, texts)) and self._log_dir.files(run) != []
        }
        return sorted(started, key=lambda run: (-started[run], run))

    def open(self, run: str, stamp: str | None = None) -> tuple[Figures, str]:
        """The run, and a stamp that changes whenever it does. An earlier stamp saves listing its tags again."""
        found = [tag for tag in self.of_run("list_tensors", "text", run) if tag.startswith(f"{tags.TEXT}/")]
        files = self._log_dir.files(run) if found else None
        if not any(map(_is_format, found)) or files == []:
            raise RunError(f"TensorBoard has no hooklog run named {run!r}.")
        if files and (stored := read_around_copies(files)):
            return stored
        loaded = _listed.get((self._experiment, run))
        if loaded is None or loaded.stamp != stamp:
            loaded = _listed[self._experiment, run] = LoadedRun(self, run, found)
            for key in list(_listed)[:-_MOST_LISTED]:
                _listed.pop(key, None)
        return loaded.through(self), loaded.stamp

    def files(self, run: str) -> list[StoredFile] | None:
        return self._log_dir.files(run)

    def scalars(self, run: str, wanted: Collection[str], with_times: bool) -> dict[str, Timed]:
        found = read_in_bulk(self._provider, self._experiment, run, wanted, self.points, with_times) if wanted else {}
        if found is None:
            names, found = list(wanted), {}
            for start in range(0, len(names), _TAGS_AT_ONCE):
                some = names[start : start + _TAGS_AT_ONCE]
                answer = self.of_run("read_scalars", "scalars", run, some, downsample=self.points)
                found |= {tag: _as_arrays(points) for tag, points in answer.items()}
        return found

    def of_run(
        self, method: str, plugin: str, run: str, wanted: Collection[str] | None = None, **options: int
    ) -> dict[str, Any]:
        only = RunTagFilter(runs=[run], tags=wanted)
        return dict(self._call(method, plugin, run_tag_filter=only, **options).get(run, {}))

    def _call(self, method: str, plugin: str, **options: Any) -> Any:
        call = getattr(self._provider, method)
        return call(self._context, experiment_id=self._experiment, plugin_name=plugin, **options)


class LoadedRun:
    """What TensorBoard has loaded of one run, less what a resume abandoned."""

    def __init__(self, source: BoardData, name: str, text_tags: list[str]) -> None:
        self._source, self._name = source, name
        self.thinned_at: int | None = source.points
        self.is_thinned = False
        found = source.of_run("read_tensors", "text", name, text_tags, downsample=_MOST_TEXTS)
        texts = [
            (tag, fields, Stamp(point.step, point.wall_time))
            for tag, points in found.items()
            for point in points
            if (fields := documents.decode(_text(point.numpy))) is not None
        ]
        # Unlike `list_scalars`, this does not walk every point under --load_fast=false.
        latest = source.of_run("read_last_scalars", "scalars", name)
        scalars = {tag: Stamp(point.step, point.wall_time) for tag, point in latest.items()}
        listed = source.of_run("list_tensors", "histograms", name)
        histograms = {tag: Stamp(series.max_step, series.max_wall_time) for tag, series in listed.items()}
        self.stamp = str(sum(map(hash, [*scalars.values(), *histograms.values(), *(text[2] for text in texts)])))
        """A hash that changes whenever the run does."""

        self._owned = _owned(texts, scalars, histograms)
        self._window: Window | None = None
        self._sampled = _newest_of_each_metric(self._owned, scalars)
        """For each watcher, a few tags that stand for its samples."""
        samples = {
            prefix: list(source.scalars(name, own, with_times=True).values()) for prefix, own in self._sampled.items()
        }
        self._resumes = self._find_resumes(texts, scalars, samples)
        formats = [tag for tag, fields, _ in texts if fields["document"] == tags.FORMAT]
        self._is_resumed = bool(self._resumes) or len(set(formats)) < len(formats)
        self.steps = self._sampled_steps()
        for own in samples.values():
            longest = max((series.steps[not_replaced(series.steps)] for series in own), key=len, default=NO_POINTS[0])
            if self._may_lack_points(longest):
                self.thinned_at = min(source.points, len(longest))
                self.is_thinned = True
        in_doubt = [tag for tag, last in scalars.items() if self._ends_abandoned(tag, last)]
        emptied = set(in_doubt) - self.points(in_doubt).keys()
        self.catalog = RunCatalog(
            name,
            [(tag, fields) for tag, fields, stamp in texts if not self._is_abandoned_finding(tag, fields, stamp)],
            {tag: owner for tag, owner in self._owned.items() if tag not in emptied},
            scalars,
        )

    def through(self, source: BoardData) -> "LoadedRun":
        """The same listing, whose points are read with another request's rights."""
        other = copy.copy(self)
        other._source = source
        return other

    def between(self, first: int, last: int) -> "LoadedRun":
        """The same run with every point of these steps, from its files, and with no other."""
        dropped = "TensorBoard keeps a random part of a long run's samples, so an outlier may be missing here."
        if not (files := self._source.files(self._name)):
            raise RunError(f"{dropped} hooklog report reads them all.")
        # What TensorBoard has kept is often too much already, which saves a look at the files.
        kept = sum(first <= step <= last for step in self.steps) * len(self._owned)
        found = window(files, first, last) if kept <= 2 * MOST_VALUES else None
        if found is None:
            raise RunError(f"{dropped} Zoom in to fewer steps, and all of them are read from the files.")
        other = copy.copy(self)
        other._window, other.thinned_at, other.is_thinned = found, None, False
        other.steps = other._sampled_steps()
        return other

    def _sampled_steps(self) -> list[int]:
        of_models = [tag for tag, owner in self._owned.items() if owner.metric.subject == "model"]
        wanted = [tag for tag in of_models if self._owned[tag].metric.is_sampled]
        found = self.points(wanted + [tag for own in self._sampled.values() for tag in own])
        return sorted({step for steps, _ in found.values() for step in steps.tolist()})

    def _may_lack_points(self, steps: Steps) -> bool:
        """A resume frees the places of the steps that it replaces, so a thinned series need not be full after one."""
        if len(steps) >= self._source.points:
            return True
        gaps, counts = np.unique(np.diff(steps), return_counts=True)
        long_gaps = int(counts[gaps >= 2 * gaps[counts.argmax()]].sum()) if len(gaps) else 0
        return self._is_resumed and long_gaps >= _LEAST_GAPS

    def curve(self, tag: str) -> tuple[Points, bool]:
        points = self.points([tag]).get(tag, NO_POINTS)
        if self._window is None and len(points[0]) < self._source.points and not self._is_resumed:
            return points, False
        if files := self._source.files(self._name):
            return whole_curve(files, tag), False
        return points, self._may_lack_points(points[0])

    def points(self, wanted: Collection[str]) -> dict[str, Points]:
        found, source = {}, self._source
        read = self._window.scalars(wanted) if self._window else source.scalars(self._name, wanted, bool(self._resumes))
        for tag, (steps, values, times) in read.items():
            if (kept := self._kept(tag, steps, times)).any():
                found[tag] = steps[kept], values[kept]
        return found

    def buckets(self, tag: str) -> dict[int, Values]:
        """Rows of left edge, right edge and count, by step."""
        if self._window is None:
            found = self._source.of_run("read_tensors", "histograms", self._name, [tag], downsample=_MOST_HISTOGRAMS)
            points = [(point.step, point.wall_time, point.numpy) for point in found.get(tag, [])]
        else:
            points = self._window.histograms(tag, _MOST_HISTOGRAMS)
        steps, times = np.array([step for step, _, _ in points], np.int64), np.array([time for _, time, _ in points])
        return {step: buckets for (step, _, buckets), keep in zip(points, self._kept(tag, steps, times)) if keep}

    def _kept(self, tag: str, steps: Steps, times: Values) -> Mask:
        kept, owner = not_replaced(steps), self._owned.get(tag)
        if owner is not None and owner.prefix in self._resumes:
            kept &= ~abandoned(self._resumes[owner.prefix], owner, steps, times)
        return kept

    def _find_resumes(
        self, texts: list[_Text], scalars: Mapping[str, Stamp], samples: dict[str, list[Timed]]
    ) -> dict[str, list[Resume]]:
        starts: dict[str, list[Stamp]] = defaultdict(list)
        witnesses: dict[str, set[Stamp]] = defaultdict(set)
        for tag, fields, stamp in texts:
            if fields["document"] == tags.FORMAT:
                starts[prefix_of_document(tag, tags.FORMAT)].append(stamp)
            elif fields["document"] == tags.FINDING and isinstance(fields.get("step"), int):
                witnesses[prefix_of_document(tag, tags.FINDING)].add(Stamp(fields["step"], stamp.time))
        for tag, last in scalars.items():
            if (owner := self._owned.get(tag)) and owner.metric.is_sampled and owner.metric.subject != "model":
                witnesses[owner.prefix].add(last)
        found = {}
        for prefix, own in samples.items():
            if resumes := find_resumes(own, starts[prefix], witnesses[prefix], self._source.points):
                found[prefix] = resumes
        return found

    def _ends_abandoned(self, tag: str, last: Stamp) -> bool:
        resumes = self._resumes.get(self._owned[tag].prefix, ()) if tag in self._owned else ()
        return any(last.step >= resume.step and last.time < resume.taken for resume in resumes)

    def _is_abandoned_finding(self, tag: str, fields: Fields, stamp: Stamp) -> bool:
        """A kept bad step goes with the findings."""
        if fields["document"] not in (tags.FINDING, tags.BAD_STEP) or not isinstance(fields.get("step"), int):
            return False
        resumes = self._resumes.get(fields.get("prefix", prefix_of_document(tag, tags.FINDING)), ())
        return any(fields["step"] >= resume.step and stamp.time < resume.written for resume in resumes)


def _newest_of_each_metric(owned: Mapping[str, Owner], scalars: Mapping[str, Stamp]) -> dict[str, list[str]]:
    newest: dict[str, dict[str, str]] = defaultdict(dict)
    for tag, last in scalars.items():
        if (owner := owned.get(tag)) and owner.metric.is_sampled and owner.metric.subject != "model":
            rival = newest[owner.prefix].get(owner.metric.base)
            if rival is None or last.time > scalars[rival].time:
                newest[owner.prefix][owner.metric.base] = tag
    return {prefix: list(chosen.values()) for prefix, chosen in newest.items()}


def _owned(texts: list[_Text], scalars: Mapping[str, Stamp], histograms: Mapping[str, Stamp]) -> dict[str, Owner]:
    owners = Owners()
    for tag, fields, _ in texts:
        owners.learn(tag, fields)
    owned, others, events = {}, [], set()
    for is_histogram, stamps in enumerate((scalars, histograms)):
        for tag, last in stamps.items():
            if owner := owners.of(tag, bool(is_histogram)):
                owned[tag] = owner
                events.add(last)
            else:
                others.append((tag, bool(is_histogram), last))
    for tag, is_histogram, last in others:
        if last in events and (owner := owners.of(tag, is_histogram, is_vouched=True)):
            owned[tag] = owner
    return owned


def _is_format(tag: str) -> bool:
    return tag.startswith(f"{tags.TEXT}/") and tag.endswith(tags.FORMAT)


def _text(tensor: NDArray[Any]) -> str:
    first = tensor.flat[0] if tensor.size else ""
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def _as_arrays(points: list[Any]) -> Timed:
    def column(name: str, dtype: type) -> NDArray[Any]:
        return np.fromiter(map(attrgetter(name), points), dtype, len(points))

    return Timed(column("step", np.int64), column("value", np.float64), column("wall_time", np.float64))
