"""A watcher's findings: one for each kind and layer, across checkpoints too."""

import logging
from collections.abc import Iterable

from hooklog.findings import loss_spike
from hooklog.findings.loss_events import with_note
from hooklog.schema.documents import Finding

logger = logging.getLogger("hooklog")


class Register:
    """Holds the findings that users see, and logs each new one."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.findings = tuple(findings)
        """Replaced and never changed, so that another thread can read it."""
        self._abandoned: list[Finding] = []

    def abandon_from(self, step: int, keeps: bool) -> None:
        """Findings that the user has just loaded stay in the list, but those of abandoned steps hide no new one."""
        self._abandoned = [finding for finding in self.findings if keeps and finding.step >= step]
        self.findings = (*(finding for finding in self.findings if finding.step < step), *self._abandoned)

    def add_note(self, found: Finding, note: str) -> Finding | None:
        """The listed finding of that kind, layer and step comes back with the note, if there is one."""
        for known in self.findings:
            if (known.kind, known.layer, known.step) == (found.kind, found.layer, found.step):
                noted = with_note(known, note)
                self.findings = tuple(noted if old is known else old for old in self.findings)
                return noted
        return None

    def add(self, finding: Finding, is_ahead: bool = False) -> Finding:
        """The known one of its kind and layer comes back, if there is one. One that `is_ahead` replaces a later one."""
        known = next((old for old in self.findings if (old.kind, old.layer) == (finding.kind, finding.layer)), None)
        if known is not None and known not in self._abandoned and not (is_ahead and finding.step < known.step):
            if known.kind == loss_spike.KIND:
                known, before = loss_spike.with_another(known, finding.step), known
                self.findings = tuple(known if old is before else old for old in self.findings)
            return known
        self._abandoned = [old for old in self._abandoned if old is not known]
        self.findings = (*(old for old in self.findings if old is not known), finding)
        logger.warning("hooklog: %s", finding)
        return finding
