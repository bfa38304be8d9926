"""The finished tiles of a run, on disk, so that a killed run continues and memory does not grow with a scene."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mcsam_d2.errors import InputError
from mcsam_d2.scenes.finding import Result
from mcsam_d2.scenes.plan import Scene
from mcsam_d2.scenes.tiles import Tile

_SETUP = """
PRAGMA locking_mode = EXCLUSIVE; -- Keeps a second run out, and needs no shared memory, which network disks lack.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS tiles (scene TEXT, y INT, x INT, packed BLOB, thumbnail BLOB, PRIMARY KEY (scene, y, x));
COMMIT;
"""


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, scene: Scene, result: Result) -> None:
        row = (scene.key, result.tile.row, result.tile.column, result.packed, result.thumbnail)
        self._database.execute("INSERT OR REPLACE INTO tiles VALUES (?, ?, ?, ?, ?)", row)

    def left(self, scene: Scene) -> list[Tile]:
        done = set(self._database.execute("SELECT y, x FROM tiles WHERE scene = ?", (scene.key,)))
        return [tile for tile in scene.tiles if tile[:2] not in done]

    def results(self, scene: Scene) -> Iterator[Result]:
        query = "SELECT packed, thumbnail FROM tiles WHERE scene = ? AND y = ? AND x = ?"
        for tile in scene.tiles:
            yield Result(tile, *self._database.execute(query, (scene.key, *tile[:2])).fetchone())


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """It is deleted when the block ends well, or when it holds nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    spent = False
    try:
        with closing(sqlite3.connect(path.absolute(), timeout=0, isolation_level=None)) as database:
            database.executescript(_SETUP)
            try:
                yield Journal(database)
                spent = True
            finally:
                spent = spent or not database.execute("SELECT 1 FROM tiles LIMIT 1").fetchone()
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise InputError(f"Another run is using {path}. Wait for it, or choose another --output.") from error
        remedy = "Check its folder's permissions and the space on its disk. If it is damaged, delete it."
        raise InputError(f"Cannot keep the finished tiles in {path} ({error}). {remedy}") from error
    finally:
        if spent:
            path.unlink(missing_ok=True)
