"""What the background thread does with each step: reduce, pool, diagnose and deliver."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

from hooklog.config import Config
from hooklog.findings import nonfinite
from hooklog.findings.diagnoser import Diagnoser
from hooklog.findings.flight import Incident
from hooklog.findings.loss_events import LossEvent, LossEvents, RankLosses
from hooklog.findings.register import Register
from hooklog.probes.registry import add_figures
from hooklog.problems import Problems
from hooklog.publish import ranks
from hooklog.publish.catalog import Catalog
from hooklog.publish.exchange import HELD_SECONDS, Exchange, Leeway
from hooklog.publish.worker import Worker
from hooklog.schema import metrics, tags
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.sinks.sink import Delivery, Entry, Sink
from hooklog.stats.records import Report, Snapshot, StepFigures
from hooklog.stats.reduction import drop_gradients, reduce

_INCIDENT_WAIT_SECONDS = 1.0
_MOST_WAITING = 64

_News = Incident | tuple[int, LossEvent | None, BadStep | None]
"""What any rank may tell rank 0 between samples."""


class Totals(NamedTuple):
    """The running counts and the findings, which a checkpoint keeps."""

    dropped: int
    overflows: int
    findings: Sequence[Finding]


@dataclass
class _Waiting:
    """One of rank 0's reports, until the other ranks' have come for it and for those before it."""

    report: Report
    has_losses_recorded: bool = False


class Publisher:
    """Turns snapshots into figures and findings, and gives them to the sinks.

    Every method runs on the background thread. Other threads may read `totals` and `samples`, no more.
    """

    def __init__(
        self,
        config: Config,
        sinks: Sequence[Sink],
        problems: Problems,
        worker: Worker,
        announce: Callable[[Finding], None],
    ) -> None:
        """Only rank 0 has sinks. The first is the run's record."""
        self._config, self._sinks, self._problems = config, sinks, problems
        self._worker, self._announce = worker, announce
        self._catalog, self._register = Catalog(config), Register()
        self._exchange: Exchange | None = None
        self._begin_diagnosing()
        self._undelivered: list[Finding] = []
        self._attempt = self._dropped = self._overflows = 0
        self.samples = 0
        self._counted = (-1, 0)
        """The step at which the count of dropped samples was last written, and that count."""
        self._flight_written = -1
        self._world = 1
        self._waiting: deque[_Waiting | Config] = deque()
        """Reports, and the changes of settings between them."""
        self._latest_step = 0

    @property
    def totals(self) -> Totals:
        return Totals(self._dropped, self._overflows, self._register.findings)

    def load(self, totals: Totals) -> None:
        self._catch_up(None)
        self._dropped, self._overflows, _ = totals
        self._register = Register(totals.findings)

    def count_dropped(self, count: int) -> None:
        self._dropped += count

    def join(self, rank: int, world: int, exchange: Exchange | None) -> None:
        self._world, self._exchange = world, exchange
        if rank:
            self._close_sinks()
            self._begin_diagnosing()

    def configure(self, config: Config) -> None:
        self._waiting.append(config)
        self._catch_up()

    def _configure(self, config: Config) -> None:
        before, self._config = self._config, config
        self._catalog.note_settings(config)
        # A norm over other parameters, or a layer with no history, would look like a sudden change.
        if (before.include, before.exclude, before.record) != (config.include, config.exclude, config.record):
            self._begin_diagnosing()

    def _begin_diagnosing(self) -> None:
        config, limits = self._config, self._config.thresholds
        self._events: LossEvents | None = None
        self._rank_losses: RankLosses | None = None
        if limits is not None and self._sinks:
            diagnoser = Diagnoser(limits, bool(config.flight_recorder), config.tag_prefix)
            self._events = LossEvents(diagnoser, self._report, self._add_note)
        # With either option the training thread follows the loss, and its events come with their examples.
        elif limits is not None and self._exchange and not (config.keep_bad_steps or config.stop_on_bad_step):
            flies_from = config.start if config.flight_recorder else sys.maxsize
            self._rank_losses = RankLosses(self._exchange.rank, limits.loss_spike, flies_from)

    def restart(self, step: int, keeps_findings: bool) -> None:
        """Training goes on from `step`. What was learnt from that step or a later one no longer holds."""
        self._catch_up(None)
        self._register.abandon_from(step, keeps_findings)
        self._catalog.restart(step)
        self._begin_diagnosing()
        self._flight_written = min(self._flight_written, step - 1)
        self._counted = (step, self._counted[1])
        self._attempt += 1

    def publish(self, snapshot: Snapshot) -> None:
        try:
            report = reduce(snapshot, self._config.histogram_values)
            if not self._sinks:
                return self._send(report)
        except Exception as error:
            return self._count_failure(error)
        self._latest_step = report.facts.step
        self._waiting.append(_Waiting(report))
        self._catch_up(HELD_SECONDS if len(self._waiting) == 1 else 0.0)

    def _send(self, report: Report) -> None:
        for event in self._rank_losses.events_in(report) if self._rank_losses else ():
            self.add_loss_event(event, None)
        if self._exchange is not None and not report.facts.has_no_sample:
            share = ranks.share_of(report, self._world, self._config.histogram_values)
            self._dropped += not self._exchange.send(share)

    def say_held(self, step: int | None) -> None:
        if self._exchange is not None:
            self._exchange.say_held(step)

    def _catch_up(self, seconds: float | None = 0.0) -> None:
        """Write all that waits, up to a sample that another rank still holds after `seconds`. With None, all of it."""
        while self._waiting:
            if not isinstance(first := self._waiting[0], _Waiting):
                self._waiting.popleft()
                self._configure(first)
                continue
            is_patient = seconds is not None and len(self._waiting) < _MOST_WAITING
            others = self._collect(first.report, Leeway(self._latest_step, seconds or 0.0) if is_patient else None)
            if others is None:
                self._record_losses_ahead()
                return self._worker.retry_soon(self._catch_up)
            self._waiting.popleft()
            self._write(first, others)
        if self._exchange is not None:
            with contextlib.suppress(RuntimeError):
                self._exchange.note_caught_up()

    def _collect(self, report: Report, leeway: Leeway | None) -> dict[int, Report] | None:
        others: dict[int, Report] | None = {}
        try:
            if self._exchange is not None and not report.facts.has_no_sample:
                others = self._exchange.collect(report, lambda: self._worker.is_awaited, leeway)
        except Exception as error:
            self._exchange = None
            self._problems.fail("reading the other ranks' samples", error, "From here on figures are rank 0's own.")
            return {}
        self._take_in(self._remote_incidents())
        return others

    def _record_losses_ahead(self) -> None:
        """They are rank 0's own, and a job that saves a checkpoint now may be killed before the sample is whole."""
        for waiting in self._waiting:
            if isinstance(waiting, _Waiting) and waiting.report.scalars and not waiting.has_losses_recorded:
                report, entries = waiting.report, self._loss_entries(waiting.report.scalars)
                with contextlib.suppress(Exception):  # they go with the sample then, which reports a failure
                    self._sinks[0].write(Delivery(report.facts.step, entries, [], self._catalog.texts, self._attempt))
                    waiting.has_losses_recorded = True

    def _write(self, waiting: _Waiting, others: Mapping[int, Report]) -> None:
        report, facts = waiting.report, waiting.report.facts
        try:
            if self._world > 1 and not facts.has_no_sample:
                report = ranks.pool({0: report, **others}, self._world, self._config.histogram_values, self._problems)
            if report.overflowed:
                drop_gradients(report)
                self._overflows += not facts.label
            add_figures(report)
            self._catalog.note(report)
        except Exception as error:
            return self._count_failure(error)
        if not facts.label:
            self._diagnose(report)
        is_sample, rows = not (facts.label or facts.has_no_sample), report.scalars
        if is_sample:
            self.samples += 1
            report.figures[tags.OVERVIEW].update(self._counts(facts.step))
        for_the_record = self._own_entries(report, {}) if waiting.has_losses_recorded else None
        own_row = rows.pop().values if is_sample and rows and rows[-1].step == facts.step else {}
        entries = self._loss_entries(rows) + self._own_entries(report, own_row)
        self._dropped += not self._deliver(facts.step, entries, for_the_record) and not facts.has_no_sample

    def _loss_entries(self, rows: Sequence[StepFigures]) -> list[Entry]:
        stem = tags.tag(tags.OVERVIEW, "", self._config.tag_prefix)
        return [Entry(row.step, row.wall_time, scalars={stem: row.values}) for row in rows]

    def _own_entries(self, report: Report, losses: Mapping[str, float]) -> list[Entry]:
        if (facts := report.facts).has_no_sample:
            return []
        figures = {**report.figures, tags.OVERVIEW: {**report.figures[tags.OVERVIEW], **losses}}
        entry = self._entry(facts.step, facts.wall_time, figures, facts.label)
        entry.is_sample, entry.is_capture = not facts.label, bool(facts.label)
        return [entry]

    def _count_failure(self, error: Exception) -> None:
        self._dropped += 1
        self._problems.fail("preparing a sample", error, "Such samples are counted in overview/dropped_steps.")

    def _diagnose(self, report: Report) -> None:
        if (events := self._events) is None:
            return
        try:
            findings = events.diagnoser.examine(report)
            if (
                self._exchange
                and report.facts.has_no_sample
                and any(found.kind == nonfinite.KIND for found in findings)
            ):
                # A NaN that reaches rank 0 now may have been born on another rank a step ago.
                time.sleep(_INCIDENT_WAIT_SECONDS)
                self.hear_the_other_ranks()
            for finding in findings:
                events.add_finding(finding)
            if not events.diagnoser.awaits_a_sample:
                events.examined(report.scalars[-1].step if report.scalars else report.facts.step - 1)
        except Exception as error:
            self._problems.fail("looking for findings", error, "The figures are still written.")

    def hear_the_other_ranks(self) -> None:
        if self._sinks:
            self._take_in(self._remote_incidents())

    def _add_note(self, found: Finding, note: str) -> None:
        if noted := self._register.add_note(replace(found, layer=self._config.tag_prefix + found.layer), note):
            self._catalog.add_finding(noted)

    def _report(self, found: Finding, is_ahead: bool = False) -> None:
        finding = replace(found, layer=self._config.tag_prefix + found.layer)
        # One that came with a checkpoint is no news, but this folder may not have it.
        self._catalog.add_finding(known := self._register.add(finding, is_ahead))
        if known is finding:
            self._undelivered.append(finding)
            self._announce(finding)

    def add_finding(self, found: Finding) -> None:
        """Only rank 0 writes one. `diagnose` may mute it, as it may any other."""
        limits = self._config.thresholds
        if self._sinks and not (limits and limits.mutes(found.kind, found.layer, self._config.tag_prefix)):
            self._report(found)
            self._deliver(max(found.step, self._latest_step), [])

    def add_loss_event(self, event: LossEvent | None, kept: BadStep | None) -> None:
        """From any rank. `kept` tells of the file that holds its batch."""
        if (about := event.finding if event else kept) is None:
            return
        if self._sinks:
            self._take_in([(about.step, event, kept)])
        elif self._exchange is not None:
            self._exchange.send_incident((about.step, event, kept))

    def publish_incident(self, incident: Incident) -> None:
        if not self._sinks:
            if self._exchange is not None:
                self._exchange.send_incident(incident.on_rank(self._exchange.rank))
            return
        if self._exchange is not None:
            # A NaN that reaches rank 0 now may have been born on another rank a step ago.
            time.sleep(_INCIDENT_WAIT_SECONDS)
        self._take_in([incident, *self._remote_incidents()])

    def _remote_incidents(self) -> list[_News]:
        with contextlib.suppress(RuntimeError):  # the store has gone, which the next sample reports
            return [] if self._exchange is None else self._exchange.collect_incidents()
        return []

    def _take_in(self, news: list[_News]) -> None:
        self._take_in_incidents([one for one in news if isinstance(one, Incident)])
        for step, event, kept in sorted((one for one in news if isinstance(one, tuple)), key=itemgetter(0)):
            if kept is not None:
                self._catalog.add_bad_step(kept)
            if event is not None and self._events is not None:
                self._events.add(event)
            self._deliver(max(step, self._latest_step), [])

    def _take_in_incidents(self, incidents: list[Incident]) -> None:
        for incident in sorted(incidents, key=lambda incident: incident.step):
            if incident.finding and self._events and (found := self._events.diagnoser.adopt(incident.finding)):
                self._events.add_finding(found)
            # A tag's steps must only go up: TensorBoard hides what came before a lower one.
            rows = [row for row in incident.rows if row.step > self._flight_written]
            self._flight_written = rows[-1].step if rows else self._flight_written
            self._deliver(incident.step, [self._entry(row.step, row.wall_time, row.figures) for row in rows])

    def _counts(self, step: int) -> dict[str, int]:
        self._counted = (step, self._dropped)
        counts = {metrics.DROPPED_STEPS: self._dropped, metrics.OVERFLOW_STEPS: self._overflows}
        return {name: count for name, count in counts.items() if count}

    def settle(self, step: int, is_last: bool) -> None:
        """For a flush or a close. `step` is the latest dropped, where a count that no sample has carried is written."""
        self._catch_up(None if is_last else HELD_SECONDS)
        if self._exchange is not None and not (self._sinks or is_last):
            self._exchange.wait_for_rank_0()
        self.hear_the_other_ranks()
        if self._sinks and not self._waiting and self._dropped > self._counted[1]:
            step = max(step, self._counted[0])
            self._deliver(step, [self._entry(step, time.time(), {tags.OVERVIEW: self._counts(step)})])

    def _entry(self, step: int, wall_time: float, figures: Mapping[str, Mapping[str, Any]], label: str = "") -> Entry:
        entry = Entry(step, wall_time)
        for metric, named in figures.items():
            if named:
                is_histogram = metric in metrics.BY_NAME and metrics.BY_NAME[metric].kind == "histogram"
                stem = tags.tag(metric, "", self._config.tag_prefix, label)
                (entry.histograms if is_histogram else entry.scalars)[stem] = named
        return entry

    def _deliver(self, step: int, entries: list[Entry], for_the_record: list[Entry] | None = None) -> bool:
        """False if the run's record could not take them. It gets `for_the_record` instead, if it has the rest."""
        delivery = Delivery(step, entries, self._undelivered, self._catalog.texts, self._attempt)
        self._undelivered, is_recorded = [], True
        for sink in self._sinks:
            try:
                is_partial = for_the_record is not None and sink is self._sinks[0]
                sink.write(replace(delivery, entries=for_the_record or []) if is_partial else delivery)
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
            if self._exchange is not None:
                with contextlib.suppress(RuntimeError):
                    self._exchange.wait_for_closes()
            self._take_in(self._remote_incidents())
            if self._events is not None and self._events.waiting:
                self._events.examined(sys.maxsize)
                self._deliver(self._latest_step, [])
            self._close_sinks()
        if self._exchange is not None:
            self._exchange.close()
