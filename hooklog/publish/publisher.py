"""What the background thread does with each step: reduce, pool, diagnose and deliver."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hooklog.config import Config
from hooklog.findings.diagnoser import Diagnoser
from hooklog.findings.flight import Incident
from hooklog.findings.register import Register
from hooklog.probes.registry import add_figures
from hooklog.problems import Problems
from hooklog.publish import ranks
from hooklog.publish.catalog import Catalog
from hooklog.publish.exchange import Exchange
from hooklog.schema import metrics, tags
from hooklog.schema.documents import Finding
from hooklog.sinks.sink import Delivery, Entry, Sink
from hooklog.stats.records import Report, Snapshot
from hooklog.stats.reduction import drop_gradients, reduce

_INCIDENT_WAIT_SECONDS = 1.0


class Totals(NamedTuple):
    dropped: int
    overflows: int
    findings: Sequence[Finding]


class Publisher:
    """Every method runs on the background thread. Other threads may read `totals`, and nothing else."""

    def __init__(
        self,
        config: Config,
        sinks: Sequence[Sink],
        problems: Problems,
        is_hurried: Callable[[], bool],
        announce: Callable[[Finding], None],
    ) -> None:
        """Only rank 0 has sinks. The first is the run's record."""
        self._config, self._sinks, self._problems = config, sinks, problems
        self._is_hurried, self._announce = is_hurried, announce
        self._catalog, self._register = Catalog(config), Register()
        self._diagnoser = self._new_diagnoser()
        self._undelivered: list[Finding] = []
        self._attempt = self._dropped = self._overflows = 0
        self._counted = (-1, 0)
        """The step at which the count of dropped samples was last written, and that count."""
        self._flight_written = -1
        self._world = 1
        self._exchange: Exchange | None = None

    @property
    def totals(self) -> Totals:
        return Totals(self._dropped, self._overflows, self._register.findings)

    def load(self, totals: Totals) -> None:
        self._dropped, self._overflows, _ = totals
        self._register = Register(totals.findings)

    def count_dropped(self, count: int) -> None:
        self._dropped += count

    def join(self, rank: int, world: int, exchange: Exchange | None) -> None:
        self._world, self._exchange = world, exchange
        if rank:
            self._close_sinks()

    def configure(self, config: Config) -> None:
        before, self._config = self._config, config
        self._catalog.note_settings(config)
        # A norm over other parameters, or a layer with no history, would look like a sudden change.
        if (before.include, before.exclude, before.record) != (config.include, config.exclude, config.record):
            self._diagnoser = self._new_diagnoser()

    def _new_diagnoser(self) -> Diagnoser | None:
        thresholds = self._config.thresholds
        return (
            None
            if thresholds is None
            else Diagnoser(thresholds, bool(self._config.flight_recorder), self._config.tag_prefix)
        )

    def restart(self, step: int, keeps_findings: bool) -> None:
        """Training goes on from `step`. What was learnt from that step or a later one no longer holds."""
        self._register.abandon_from(step, keeps_findings)
        self._catalog.restart(step)
        self._diagnoser = self._new_diagnoser()
        self._flight_written = min(self._flight_written, step - 1)
        self._counted = (step, self._counted[1])
        self._attempt += 1

    def publish(self, snapshot: Snapshot) -> None:
        facts = snapshot.facts
        try:
            report = self._pooled(reduce(snapshot, self._config.histogram_values))
            if report is None:
                return
            if report.overflowed:
                drop_gradients(report)
                self._overflows += not facts.label
            add_figures(report)
            self._catalog.note(report)
        except Exception as error:
            self._dropped += 1
            self._problems.fail("preparing a sample", error, "Such samples are counted in overview/dropped_steps.")
            return
        if not facts.label:
            self._diagnose(report)
        is_sample = not (facts.label or facts.is_bare)
        if is_sample:
            report.figures[tags.OVERVIEW].update(self._counts(facts.step))
        rows, stem = report.scalars, tags.tag(tags.OVERVIEW, "", self._config.tag_prefix)
        if is_sample and rows and rows[-1].step == facts.step:
            report.figures[tags.OVERVIEW].update(rows.pop().values)
        entries = [Entry(row.step, row.wall_time, scalars={stem: row.values}) for row in rows]
        if not facts.is_bare:
            entries.append(self._entry(facts.step, facts.wall_time, report.figures, facts.label))
            entries[-1].is_sample, entries[-1].is_capture = is_sample, not is_sample
        self._dropped += not self._deliver(facts.step, entries) and not facts.is_bare

    def _pooled(self, report: Report) -> Report | None:
        most, exchange = self._config.histogram_values, self._exchange
        if report.facts.is_bare:
            return report if self._sinks else None
        if not self._sinks:
            self._dropped += exchange is not None and not exchange.send(ranks.share_of(report, self._world, most))
            return None
        if self._world == 1:
            return report
        others = {}
        try:
            others = {} if exchange is None else exchange.collect(report, self._is_hurried)
            self._take_in(self._remote_incidents())
        except RuntimeError as error:
            self._exchange = None
            self._problems.fail("reading the other ranks' samples", error, "From here on figures are rank 0's own.")
        return ranks.pool({0: report, **others}, self._world, most, self._problems)

    def _diagnose(self, report: Report) -> None:
        try:
            for finding in self._diagnoser.examine(report) if self._diagnoser else ():
                self._report(finding)
        except Exception as error:
            self._problems.fail("looking for findings", error, "The figures are still written.")

    def _report(self, found: Finding) -> None:
        finding = Finding(found.kind, self._config.tag_prefix + found.layer, found.step, found.message)
        # One that came with a checkpoint is no news, but this folder may not have it.
        self._catalog.add_finding(known := self._register.add(finding))
        if known is finding:
            self._undelivered.append(finding)
            self._announce(finding)

    def publish_incident(self, incident: Incident) -> None:
        if not self._sinks:
            if self._exchange is not None:
                self._exchange.send_incident(incident.on_rank(self._exchange.rank))
            return
        if self._exchange is not None:
            # A NaN that reaches rank 0 now may have been born on another rank a step ago.
            time.sleep(_INCIDENT_WAIT_SECONDS)
        self._take_in([incident, *self._remote_incidents()])

    def _remote_incidents(self) -> list[Incident]:
        return self._exchange.collect_incidents() if self._exchange and self._config.flight_recorder else []

    def _take_in(self, incidents: list[Incident]) -> None:
        for incident in sorted(incidents, key=lambda incident: incident.step):
            if incident.finding and self._diagnoser is not None and self._diagnoser.adopt(incident.finding):
                self._report(incident.finding)
            # A tag's steps must only go up: TensorBoard hides what came before a lower one.
            rows = [row for row in incident.rows if row.step > self._flight_written]
            self._flight_written = rows[-1].step if rows else self._flight_written
            self._deliver(incident.step, [self._entry(row.step, row.wall_time, row.figures) for row in rows])

    def _counts(self, step: int) -> dict[str, int]:
        self._counted = (step, self._dropped)
        counts = {metrics.DROPPED_STEPS: self._dropped, metrics.OVERFLOW_STEPS: self._overflows}
        return {name: count for name, count in counts.items() if count}

    def settle(self, step: int) -> None:
        """Write a count of dropped steps that no sample has carried yet. `step` is the latest dropped."""
        if self._sinks and self._dropped > self._counted[1]:
            step = max(step, self._counted[0])
            self._deliver(step, [self._entry(step, time.time(), {tags.OVERVIEW: self._counts(step)})])

    def _entry(self, step: int, wall_time: float, figures: Mapping[str, Mapping[str, Any]], label: str = "") -> Entry:
        entry = Entry(step, wall_time)
        for metric, named in figures.items():
            if named:
                is_histogram = metric != tags.OVERVIEW and metrics.BY_NAME[metric].kind == "histogram"
                stem = tags.tag(metric, "", self._config.tag_prefix, label)
                (entry.histograms if is_histogram else entry.scalars)[stem] = named
        return entry

    def _deliver(self, step: int, entries: list[Entry]) -> bool:
        """False if the run's record could not take them."""
        delivery = Delivery(step, entries, self._undelivered, self._catalog.texts, self._attempt)
        self._undelivered, is_recorded = [], True
        for sink in self._sinks:
            try:
                sink.write(delivery)
            except Exception as error:
                outcome = "The event files are still written."
                if sink is self._sinks[0]:
                    is_recorded = False
                    outcome = "Samples are counted in overview/dropped_steps until a new file can be started."
                self._problems.fail(f"writing to {sink}", error, outcome)
        return is_recorded

    def _close_sinks(self) -> None:
        sinks, self._sinks = self._sinks, ()
        for sink in sinks:
            sink.close()

    def close(self) -> None:
        if self._sinks:
            self._take_in(self._remote_incidents())
            self._close_sinks()
        if self._exchange is not None:
            self._exchange.close()
