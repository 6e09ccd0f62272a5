"""A watcher's findings: one for each kind and layer, across checkpoints too."""

import logging
from collections.abc import Iterable

from hooklog.schema.documents import Finding

logger = logging.getLogger("hooklog")


class Register:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.findings = tuple(findings)
        """Replaced and never changed, so that another thread can read it."""
        self._abandoned: list[Finding] = []

    def abandon_from(self, step: int, keeps: bool) -> None:
        """Findings that the user has just loaded stay in the list, but those of abandoned steps hide no new one."""
        self._abandoned = [finding for finding in self.findings if keeps and finding.step >= step]
        self.findings = (*(finding for finding in self.findings if finding.step < step), *self._abandoned)

    def add(self, finding: Finding) -> Finding:
        """The earlier one of its kind and layer comes back, if there is one."""
        known = next((old for old in self.findings if (old.kind, old.layer) == (finding.kind, finding.layer)), None)
        if known is not None and known not in self._abandoned:
            return known
        self._abandoned = [old for old in self._abandoned if old is not known]
        self.findings = (*(old for old in self.findings if old is not known), finding)
        logger.warning("hooklog: %s", finding)
        return finding
