"""What the background thread does with each step: reduce, pool, diagnose and write."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from hooklog.config import Config
from hooklog.findings.diagnoser import Diagnoser
from hooklog.findings.flight import Incident
from hooklog.problems import Problems
from hooklog.publish import ranks
from hooklog.publish.catalog import Catalog
from hooklog.publish.events import Events, add_report
from hooklog.publish.exchange import Exchange
from hooklog.publish.sink import Sink
from hooklog.schema import metrics, tags
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report, Snapshot
from hooklog.stats.reduction import drop_gradients, reduce

logger = logging.getLogger("hooklog")

_INCIDENT_WAIT_SECONDS = 1.0


class Publisher:
    def __init__(self, config: Config, sink: Sink | None, problems: Problems, is_hurried: Callable[[], bool]) -> None:
        """Only rank 0 has a sink."""
        self._config, self._sink, self._problems, self._is_hurried = config, sink, problems, is_hurried
        self._catalog = Catalog(config)
        self._diagnoser = self._new_diagnoser()
        self._generation: int | None = None
        self._counted = (-1, 0)
        self._flight_written = -1
        self.world = 1
        self.exchange: Exchange | None = None
        self.dropped = self.overflows = 0
        self.findings: list[Finding] = []
        self._abandoned: list[Finding] = []
        self.unannounced: deque[Finding] = deque()

    def _new_diagnoser(self) -> Diagnoser | None:
        thresholds = self._config.thresholds
        return None if thresholds is None else Diagnoser(thresholds, bool(self._config.flight_recorder))

    def restart(self, step: int, loaded: Sequence[Finding]) -> None:
        """Training goes on from `step`. What was learnt from that step or a later one no longer holds.

        Findings that the user has `loaded` stay in the watcher's list, but those of such steps hide no new one.
        """
        self._abandoned = [finding for finding in loaded if finding.step >= step]
        self.findings[:] = [finding for finding in self.findings if finding.step < step] + self._abandoned
        self._catalog.restart(step)
        self._diagnoser = self._new_diagnoser()
        self._flight_written = min(self._flight_written, step - 1)
        self._counted = (step, self._counted[1])

    def publish(self, snapshot: Snapshot) -> None:
        facts = snapshot.facts
        try:
            report = self._pooled(reduce(snapshot, self._config.histogram_values))
            if report is None:
                return
            if report.overflowed:
                drop_gradients(report)
                self.overflows += not facts.label
            dead_units = report.dead_units()
            events = Events(facts.step, facts.wall_time, self._config.tag_prefix, facts.label)
            add_report(events, report, dead_units, self._config)
            self._catalog.note(report)
        except Exception as error:
            self.dropped += 1
            self._problems.fail("preparing a sample", error, "Such samples are counted in overview/dropped_steps.")
            return
        if not facts.label:
            self._diagnose(report, dead_units)
            self._add_counts(events, facts.step)
        if not self._write(facts.step, events.messages()):
            self.dropped += 1

    def _pooled(self, report: Report) -> Report | None:
        most = self._config.histogram_values
        if self._sink is None:
            if self.exchange is not None and not self.exchange.send(ranks.share_of(report, self.world, most)):
                self.dropped += 1
            return None
        if self.world == 1:
            return report
        others = {}
        try:
            others = {} if self.exchange is None else self.exchange.collect(report, self._is_hurried)
            self._take_in(self._remote_incidents())
        except RuntimeError as error:
            self.exchange = None
            self._problems.fail("reading the other ranks' samples", error, "From here on figures are rank 0's own.")
        return ranks.pool({0: report, **others}, self.world, most, self._problems)

    def _diagnose(self, report: Report, dead_units: dict[str, float]) -> None:
        try:
            for finding in self._diagnoser.examine(report, dead_units) if self._diagnoser else ():
                self._announce(finding)
        except Exception as error:
            self._problems.fail("looking for findings", error, "The figures are still written.")

    def _announce(self, finding: Finding) -> None:
        finding = Finding(finding.kind, self._config.tag_prefix + finding.layer, finding.step, finding.message)
        known = next((old for old in self.findings if (old.kind, old.layer) == (finding.kind, finding.layer)), None)
        if known is not None and known in self._abandoned:
            self._abandoned.remove(known)
            self.findings.remove(known)
            known = None
        # One that came with a checkpoint is no news, but this folder may not have it.
        self._catalog.add_finding(known or finding)
        if known is None:
            self.findings.append(finding)
            self.unannounced.append(finding)
            logger.warning("hooklog: %s", finding)

    def publish_incident(self, incident: Incident) -> None:
        if self._sink is None:
            if self.exchange is not None:
                self.exchange.send_incident(incident.on_rank(self.exchange.rank))
            return
        if self.exchange is not None:
            # A NaN that reaches rank 0 now may have been born on another rank a step ago.
            time.sleep(_INCIDENT_WAIT_SECONDS)
        self._take_in([incident, *self._remote_incidents()])

    def _remote_incidents(self) -> list[Incident]:
        return self.exchange.collect_incidents() if self.exchange and self._config.flight_recorder else []

    def _take_in(self, incidents: list[Incident]) -> None:
        for incident in sorted(incidents, key=lambda incident: incident.finding.step):
            if self._diagnoser is not None and self._diagnoser.adopt(incident.finding):
                self._announce(incident.finding)
            written = []
            for row in incident.rows:
                # A tag's steps must only go up: TensorBoard hides what came before a lower one.
                if row.step > self._flight_written:
                    self._flight_written = row.step
                    events = Events(row.step, row.wall_time, self._config.tag_prefix)
                    events.scalars(metrics.FLIGHT_ACTIVATION_NORM, row.activations)
                    events.scalars(metrics.FLIGHT_GRAD_OUTPUT_NORM, row.gradients)
                    written += events.messages()
            self._write(incident.finding.step, written)

    def _add_counts(self, events: Events, step: int) -> None:
        counts = {metrics.DROPPED_STEPS: self.dropped, metrics.OVERFLOW_STEPS: self.overflows}
        events.scalars(tags.OVERVIEW, {name: count for name, count in counts.items() if count})
        self._counted = (step, self.dropped)

    def count_dropped(self, count: int) -> None:
        self.dropped += count

    def give_up_sink(self) -> None:
        """This process has turned out not to be rank 0."""
        if self._sink is not None:
            self._sink.close()
        self._sink = None

    def settle(self, step: int) -> None:
        """Write a count of dropped steps that no sample has carried yet. `step` is the latest dropped."""
        if self._sink is not None and self.dropped > self._counted[1]:
            step = max(step, self._counted[0])
            events = Events(step, time.time(), self._config.tag_prefix)
            self._add_counts(events, step)
            self._write(step, events.messages())

    def _write(self, step: int, events: list[bytes]) -> bool:
        assert self._sink is not None
        try:
            if (generation := self._sink.generation()) != self._generation:
                self._generation = generation
                self._catalog.mark_lost()
            texts = Events(step, time.time())
            for tag, text in self._catalog.unwritten().items():
                texts.text(tag, text)
            self._sink.write(texts.messages() + events)
        except Exception as error:
            self._problems.fail(
                f"writing to {self._sink.folder.location}",
                error,
                "Samples are counted in overview/dropped_steps until a new file can be started.",
            )
            return False
        self._catalog.mark_written()
        return True

    def close(self) -> None:
        if self._sink is not None:
            self._take_in(self._remote_incidents())
            self._sink.close()
        if self.exchange is not None:
            self.exchange.close()
