"""Rewards for the benchmarks. Scoring processes import this file, so it imports nothing heavy."""

import asyncio


def checksum(response_ids: list[int]) -> float:
    """A cheap score that differs within almost every group, so no group can be skipped."""
    return sum(response_ids) % 97 / 96


async def slow_checksum(response_ids: list[int], seconds: float) -> float:
    """The same score from something that makes us wait, such as a remote judge."""
    await asyncio.sleep(seconds)
    return checksum(response_ids)
