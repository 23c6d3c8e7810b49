from pathlib import Path

import attrs

from benchmarks import records
from opreg.records import files
from opreg.runtime.decision import Decision

SAMPLE = files.read(Path(__file__).parents[1] / "records/format-1.jsonl").records


def test_a_winner_ships_only_if_its_gain_shows_in_the_whole_function(tmp_path):
    *trials, candidate, default = SAMPLE
    won = attrs.evolve(candidate, status="winner")
    search, tasks = [*trials, won, attrs.evolve(default, status="finalist")], {won.task}
    assert records.winners(search, set(), keep_default=False) == []
    records.ship(records.winners(search, tasks, keep_default=False), tmp_path / "log")
    assert files.read(tmp_path / "log").records == [won]
    records.ship(records.winners(search, tasks, keep_default=True), tmp_path / "log")
    assert files.read(tmp_path / "log").records == [default]


def test_a_gain_does_not_ship_at_the_cost_of_nearby_shapes_or_of_memory():
    plane = lambda source: [Decision("plane:scores", ("tiled", "stored"), "stored", source)]
    assert records.objection(1.5, 1.0, plane("default")) is None
    assert "memory" in records.objection(1.5, 1.0, plane("tuned"))
    assert "0.60x at a nearby shape" in records.objection(1.5, 0.6, [])
    assert "too little" in records.objection(1.02, 1.0, [])
