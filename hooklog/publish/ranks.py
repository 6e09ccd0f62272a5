"""Pool the ranks' reports into the one that a single process would have made on the joined batch."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from hooklog.problems import Problems, listed
from hooklog.stats import summary
from hooklog.stats.readings import (
    LAYER_GRADIENTS,
    NORMS,
    PARAMETER_CHANNELS,
    UNITS,
    Channel,
    Placement,
    pool_norms,
    pool_units,
)
from hooklog.stats.records import Report


def share_of(report: Report, world: int, most: int | None) -> Report:
    """What another rank sends: only what rank 0 cannot know, and its share of the drawn values."""
    # Twice the even share lets a rank with a larger batch weigh in by its size.
    quota = None if most is None else max(16, 2 * most // world)
    facts = replace(report.facts, parameters={}, optimizers=[])
    shared = Report(facts, placements=report.placements, incomplete=report.incomplete, overflowed=report.overflowed)
    for source, target in zip(_tables(report), _tables(shared)):
        for channel, named in source.items():
            for name, figure in named.items():
                if (channel, name) in report.placements or (channel not in PARAMETER_CHANNELS and facts.peers):
                    if isinstance(figure, summary.Summary) and quota is not None and figure.draw.size > quota:
                        figure = replace(figure, draw=summary.redraw([figure], quota))
                    target[channel][name] = figure
    return shared


def pool(reports: dict[int, Report], world: int, most: int | None, problems: Problems) -> Report:
    own = reports[0]
    peers = sorted(reports.keys() & (own.facts.peers or {0}))
    facts = replace(own.facts, outputs=dict(own.facts.outputs))
    for rank in peers:
        for name, output in reports[rank].facts.outputs.items():
            facts.outputs.setdefault(name, output)
        facts.unreached &= reports[rank].facts.unreached
    pooled = Report(facts, overflowed=any(report.overflowed for report in reports.values()), scale=own.scale)
    incomplete = set().union(*(report.incomplete for report in reports.values()))

    unpooled = []
    for index, table in enumerate(_tables(pooled)):
        pieces: dict[tuple[Channel, str], dict[int, Any]] = defaultdict(dict)
        for rank, report in sorted(reports.items()):
            for channel, named in _tables(report)[index].items():
                for name, figure in named.items():
                    pieces[channel, name][rank] = figure
        for (channel, name), figures in pieces.items():
            if (channel, name) in incomplete or not (0 in figures or figures.keys() & peers):
                continue
            is_parameter = channel in PARAMETER_CHANNELS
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
            table[channel][name] = _joined(channel, [figures[rank] for rank in ranks], replicas, most)
            if not is_parameter and len(behind) < world and name in facts.outputs:
                pooled.ranks[name] = behind
    _name_what_is_missing(own, set(reports), world, unpooled, problems)
    return pooled


def expected_ranks(own: Report, world: int) -> frozenset[int]:
    """The ranks that hold a part of this model's figures."""
    return frozenset(range(world)) if own.facts.tensor_parallel else own.facts.peers or frozenset({0})


def _tables(report: Report) -> tuple[dict[Channel, dict[str, Any]], ...]:
    return report.values, report.norms, report.units


def _whole_replicas(places: dict[int, Placement | None], only_first: bool) -> tuple[list[int], int]:
    """One rank for each shard of every group that is all there, and the number of those groups."""
    groups: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for rank, place in places.items():
        if place is not None:
            groups[place.group, place.shards].setdefault(place.shard, rank)
    candidates = list(groups.items())[: 1 if only_first else None]
    whole = [holders for (_, shards), holders in candidates if len(holders) == shards]
    return [rank for holders in whole for rank in holders.values()], len(whole)


def _joined(channel: Channel, figures: list[Any], replicas: int, most: int | None) -> Any:
    # Each rank differentiates its own loss, and the step's loss is their mean.
    divisor = replicas if channel in LAYER_GRADIENTS else 1
    if channel in NORMS:
        return pool_norms(figures) / divisor
    if channel in UNITS:
        return pool_units(figures)
    joined = summary.pool(figures, most)
    return joined if divisor == 1 else joined.divided(divisor)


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
