"""Pool the ranks' reports into the one that a single process would have made on the joined batch."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from hooklog.problems import Problems, listed
from hooklog.stats.evidence import LoopEvidence
from hooklog.stats.ledger import Channel, Placement
from hooklog.stats.records import Report


def share_of(report: Report, world: int, most: int | None) -> Report:
    """What another rank sends: only what rank 0 cannot know, and its share of the drawn values."""
    # Twice the even share lets a rank with a larger batch weigh in by its size.
    quota = None if most is None else max(16, 2 * most // world)
    facts = replace(report.facts, parameters={}, optimizers=[], evidence=LoopEvidence())
    shared = Report(facts, placements=report.placements, incomplete=report.incomplete, overflowed=report.overflowed)
    for channel, named in report.pooled.items():
        for name, figure in named.items():
            if (channel, name) in report.placements or (facts.peers and not channel.of_parameters):
                shared[channel][name] = figure if quota is None else channel.accumulator.thinned(figure, quota)
    return shared


def pool(reports: dict[int, Report], world: int, most: int | None, problems: Problems) -> Report:
    own = reports[0]
    peers = sorted(reports.keys() & (own.facts.peers or {0}))
    facts = replace(own.facts, outputs=dict(own.facts.outputs))
    for rank in peers:
        for name, output in reports[rank].facts.outputs.items():
            facts.outputs.setdefault(name, output)
        facts.unreached &= reports[rank].facts.unreached
    pooled = Report(
        facts, overflowed=any(report.overflowed for report in reports.values()), scale=own.scale, scalars=own.scalars
    )
    incomplete = set().union(*(report.incomplete for report in reports.values()))

    unpooled = []
    pieces: dict[tuple[Channel[Any], str], dict[int, Any]] = defaultdict(dict)
    for rank, report in sorted(reports.items()):
        for channel, named in report.pooled.items():
            for name, figure in named.items():
                pieces[channel, name][rank] = figure
    for (channel, name), figures in pieces.items():
        if (channel, name) in incomplete or not (0 in figures or figures.keys() & peers):
            continue
        is_parameter = channel.of_parameters
        if (channel, name) in own.placements:
            places = {rank: reports[rank].placements.get((channel, name)) for rank in figures}
            ranks, replicas = _whole_replicas(places, only_first=is_parameter)
            behind = sorted(figures)
        else:
            behind = [0] if is_parameter else peers
            ranks, replicas = [rank for rank in behind if rank in figures], len(behind)
        if not ranks:
            unpooled.append(name)
            facts.gradients_whole &= not is_parameter
            continue
        pooled[channel][name] = _joined(channel, [figures[rank] for rank in ranks], replicas, most)
        if not is_parameter and len(behind) < world and name in facts.outputs:
            pooled.ranks[name] = behind
    _name_what_is_missing(own, set(reports), world, unpooled, problems)
    return pooled


def expected_ranks(own: Report, world: int) -> frozenset[int]:
    """The ranks that hold a part of this model's figures."""
    return frozenset(range(world)) if own.facts.tensor_parallel else own.facts.peers or frozenset({0})


def _whole_replicas(places: dict[int, Placement | None], only_first: bool) -> tuple[list[int], int]:
    """One rank for each shard of every group that is all there, and the number of those groups."""
    groups: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for rank, place in places.items():
        if place is not None:
            groups[place.group, place.shards].setdefault(place.shard, rank)
    candidates = list(groups.items())[: 1 if only_first else None]
    whole = [holders for (_, shards), holders in candidates if len(holders) == shards]
    return [rank for holders in whole for rank in holders.values()], len(whole)


def _joined(channel: Channel[Any], figures: list[Any], replicas: int, most: int | None) -> Any:
    joined = channel.accumulator.pool(figures, most)
    # Each rank differentiates its own loss, and the step's loss is their mean.
    return channel.accumulator.divided(joined, replicas) if channel.is_gradient and replicas > 1 else joined


def _name_what_is_missing(own: Report, present: set[int], world: int, unpooled: list[str], problems: Problems) -> None:
    facts = own.facts
    if absent := sorted(expected_ranks(own, world) - present):
        problems.warn(
            "absent ranks",
            f"rank {listed(absent, 8)} sent nothing for step {facts.step}: it does not watch, samples other steps, "
            f"lags or has died. Such steps' per-layer figures cover only rank {listed(sorted(present), 8)}.",
        )
    if unpooled:
        problems.warn(
            "absent shards",
            f"shards of {listed(dict.fromkeys(unpooled))} are on ranks that sent nothing, so their figures are left "
            "out. Call watch on every rank.",
        )
    if facts.peers is None and not facts.tensor_parallel:
        problems.warn(
            "own rank",
            f"there are {world} ranks, but this model is not under DDP or FSDP. All its figures are rank 0's own, "
            "and gradients are as they were when the backward ended.",
        )
