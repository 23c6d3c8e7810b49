"""Gives each device its campaign's next request, and writes each result as it comes."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opreg.records import files, library
from opreg.records.record import Record
from opreg.tuning.campaign import Budget, Campaign
from opreg.tuning.job import TuningError
from opreg.tuning.pools import Station
from opreg.tuning.progress import Progress
from opreg.tuning.task import Request
from opreg.tuning.trials import Outcome


class Session:
    """One run of the tuner. Like devices share a campaign."""

    def __init__(
        self,
        stations: Sequence[Station],
        log: Path,
        others: Sequence[Path],
        budget: Budget,
        seed: int,
    ) -> None:
        self._log, self._budget = log, budget
        own, rest = library.load([log]), [log for tier in library.tiers(others) for log in tier]
        kinds: dict[Any, Campaign] = {}
        self._campaigns: dict[Station, Campaign] = {}
        for station in stations:
            survey = station.survey
            key = tuple(subject.blank.task for subject in (survey.whole, *survey.kernels))
            if key not in kinds:
                kinds[key] = Campaign(survey, own, rest, budget, seed)
            self._campaigns[station] = kinds[key]
        self.campaigns = list(kinds.values())
        self._written = 0

    def run(self, progress: Callable[[Progress], None]) -> None:
        idle, lost = list(self._campaigns), ""
        running: dict[concurrent.futures.Future[Outcome], tuple[Station, Request]] = {}
        returned: dict[Campaign, list[Request]] = {campaign: [] for campaign in self.campaigns}
        while True:
            for station in list(idle):
                campaign = self._campaigns[station]
                if returned[campaign]:
                    request = returned[campaign].pop()
                elif (following := next(campaign.requests, None)) is None:
                    continue
                elif (request := following).task:
                    request.task.running += 1
                idle.remove(station)
                running[station.submit(*request.call, within=request.within)] = station, request
            if not running:
                break
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                station, request = running.pop(future)
                campaign = self._campaigns[station]
                if (error := future.exception()) is not None:
                    returned[campaign].append(request)
                    lost = str(error).strip().splitlines()[0]
                    continue
                idle.append(station)
                if request.task:
                    request.task.running -= 1
                if not (outcome := future.result()).late:
                    self._write(campaign, request.finish(outcome))
            progress(self._progress())
        if any(returned.values()):
            raise TuningError(f"a device was lost for good; tune again to resume ({lost})")

    def _write(self, campaign: Campaign, records: Sequence[Record]) -> None:
        if records:
            files.append(self._log, records)
            self._written += sum(record.status in ("trial", "failed") for record in records)
            for task in campaign.tasks:
                task.records += [r for r in records if r.task == task.subject.blank.task]
            if any(record.is_final for record in records):
                library.changed()

    def _progress(self) -> Progress:
        budget, campaigns = self._budget, self.campaigns
        spent = sum(task.spent for campaign in campaigns for task in campaign.tasks)
        allowed = None if budget.trials is None else budget.trials * len(campaigns)
        left, elapsed = budget.seconds_left(), time.monotonic() - budget.start
        finals = sum(campaign.closing_cost(campaign.kernels) for campaign in campaigns)
        if not any(campaign.searching for campaign in campaigns):
            left = finals
        elif allowed is not None and self._written:
            left = min(left, max(allowed - spent, 0) * elapsed / self._written + finals)
        current = [t for campaign in campaigns for t in campaign.kernels or campaign.programs]
        timed = [(t.subject.count, t.default.seconds, t.best) for t in current if t.default]
        default = sum(count * (usual or 0) for count, usual, _ in timed)
        best = sum(count * (best or 0) for count, _, best in timed)
        return Progress(round(spent), allowed, default, best, elapsed, max(left, 0))
