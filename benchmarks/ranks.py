"""The bytes that one sample sends to rank 0, and the time to pool them, by number of ranks.

python benchmarks/ranks.py

One process trains a step of GPT-2 small, and its real message stands for each other rank's.
"""

import tempfile
import time
from dataclasses import replace
from unittest import mock

import torch
import transformers

import hooklog
from hooklog.problems import Problems
from hooklog.publish import exchange, publisher, ranks


def one_report():
    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.randint(50257, (1, 64))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(publisher, "add_report", wraps=publisher.add_report) as spy,
        hooklog.watch(model, folder, strict=True),
    ):
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
    return spy.call_args.args[1]


def main():
    report, most = one_report(), hooklog.Config().histogram_values
    print(f"{len(report.facts.outputs)} recorded outputs\n")
    print("| ranks | values drawn on each | kB from each | MB into rank 0 | seconds to pool |\n" + "| --- " * 5 + "|")
    for world in (2, 8, 64, 512):
        own = replace(report, facts=replace(report.facts, peers=frozenset(range(world))))
        shared = ranks.share_of(own, world, most)
        message = exchange.pack(shared)
        drawn = max(summary.draw.size for named in shared.values.values() for summary in named.values())
        started = time.process_time()
        ranks.pool(
            {0: own, **{rank: exchange.unpack(message) for rank in range(1, world)}}, world, most, Problems(True)
        )
        seconds = time.process_time() - started
        each, total = len(message) / 1e3, len(message) * (world - 1) / 1e6
        print(f"| {world} | {drawn} | {each:,.0f} | {total:.1f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
