"""The SQLite database of a build folder's measurements and verdicts. The CSVs are views of it."""

import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmery.errors import BuildError
from gemmery.plugins import reads
from gemmery.results.measurement import Measurement, Status

Key = tuple[str, str]  # a library's hash, and run-time options
UNRECORDED_CHECKER = ""  # of the rows from format 1, which did not record theirs

# The column `judge` holds the checker hash, which covers the reference, the tolerance and the
# verifier. A `setting` is a hash of that, the problem, the inputs, the method, the device model and
# the driver. Each script takes a journal to the next format.
_MIGRATIONS = (
    """
    CREATE TABLE screens (
        setting TEXT, library TEXT, options TEXT, problem TEXT, status TEXT, result TEXT,
        PRIMARY KEY (setting, library, options)
    ) WITHOUT ROWID;
    CREATE INDEX wrong ON screens (library) WHERE status = 'wrong';
    CREATE TABLE finals (
        setting TEXT, contenders TEXT, results TEXT, PRIMARY KEY (setting, contenders)
    );
    CREATE TABLE revision (number INTEGER);
    INSERT INTO revision VALUES (0);
    """,
    """
    ALTER TABLE screens ADD COLUMN judge TEXT DEFAULT '';
    ALTER TABLE screens ADD COLUMN checksum INTEGER;
    ALTER TABLE finals ADD COLUMN checksum INTEGER;
    CREATE TABLE trials (
        judge TEXT, scope TEXT, device TEXT, library TEXT, options TEXT, status TEXT, result TEXT,
        checksum INTEGER, PRIMARY KEY (judge, scope, device, library, options)
    ) WITHOUT ROWID;
    """,
)
JOURNAL_FORMAT = len(_MIGRATIONS)


@dataclass(frozen=True)
class Finding:
    """A trial that a candidate failed."""

    key: Key
    scope: str
    detail: str


def _checksum(cells: Sequence[object]) -> int:
    return zlib.crc32(repr(tuple(cells)).encode())


class Journal:
    """Reads and writes the journal. It is safe to use from several threads."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._lock = threading.Lock()
        self.reads: dict[str, str] = {}  # the reads behind every result returned or recorded

    def _rows(self, table: str, condition: str, *values: str) -> list[Any]:
        """Select rows and verify their checksums, which rows from format 1 lack."""
        with self._lock:
            rows = self._database.execute(
                f"SELECT * FROM {table} WHERE {condition}", values
            ).fetchall()
        if any(row[-1] not in (None, _checksum(row[:-1])) for row in rows):
            raise sqlite3.DatabaseError(f"a row of its {table} has changed since it was written")
        return [row[:-1] for row in rows]

    def _put(self, table: str, *cells: str) -> None:
        row = (*map(str, cells), _checksum(list(map(str, cells))))
        self._database.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    def _stored(self, result: Measurement) -> dict[str, object]:
        reads.trust(result.reads)
        self._rely_on(result)
        return {name: x for name, x in vars(result).items() if name != "reads" or x}

    def _holds(self, result: Measurement) -> bool:
        """Whether everything that a result's reference read is unchanged."""
        if not reads.are_current(result.reads):
            return False
        self._rely_on(result)
        return True

    def _rely_on(self, result: Measurement) -> None:
        for name, state in result.reads.items():
            if self.reads.setdefault(name, state) != state:
                self.reads[name] = "changed during the run"

    def _results(self, rows: Iterable[Any], column: int) -> list[tuple[Any, Measurement]]:
        pairs = ((row, Measurement(**json.loads(row[column]))) for row in rows)
        return [(row, result) for row, result in pairs if self._holds(result)]

    def screens(self, setting: str) -> dict[Key, Measurement]:
        rows = self._rows("screens", "setting = ?", setting)
        return {(row[1], row[2]): result for row, result in self._results(rows, 5)}

    def record_screen(
        self,
        checker_hash: str,
        setting: str,
        key: Key,
        problem: str,
        result: Measurement,
        again: bool,
    ) -> None:
        """Store a screen. `again` means that it may replace a row, making earlier CSVs stale."""
        with self._lock, self._database:
            text = json.dumps(self._stored(result))
            self._put("screens", setting, *key, problem, result.status, text, checker_hash)
            if again or result.status == Status.WRONG:
                self._revise()

    def forget_screen(self, setting: str, key: Key) -> None:
        with self._lock, self._database:
            self._database.execute(
                "DELETE FROM screens WHERE setting = ? AND library = ? AND options = ?",
                (setting, *key),
            )
            self._revise()

    def final(self, setting: str, finalists: str) -> list[Measurement] | None:
        rows = self._rows("finals", "setting = ? AND contenders = ?", setting, finalists)
        results = [Measurement(**result) for row in rows for result in json.loads(row[2])]
        return results if rows and all(map(self._holds, results)) else None

    def record_final(
        self, setting: str, finalists: str, results: Sequence[Measurement], alone: bool
    ) -> None:
        """Store a final round. With `alone`, it replaces all earlier rounds of that setting."""
        with self._lock, self._database:
            if alone:
                self._database.execute("DELETE FROM finals WHERE setting = ?", (setting,))
                self._revise()
            self._put("finals", setting, finalists, json.dumps(list(map(self._stored, results))))

    def trials(self, checker_hash: str, scope: str, device: str) -> dict[Key, Measurement]:
        rows = self._rows(
            "trials", "judge = ? AND scope = ? AND device = ?", checker_hash, scope, device
        )
        return {(row[3], row[4]): result for row, result in self._results(rows, 6)}

    def record_trial(
        self, checker_hash: str, scope: str, device: str, key: Key, result: Measurement
    ) -> None:
        """Store a verdict, replacing a failure of the same trials on any device."""
        with self._lock, self._database:
            cleared = self._database.execute(
                "DELETE FROM trials WHERE judge = ? AND scope = ? AND library = ? AND options = ? "
                "AND status = 'wrong'",
                (checker_hash, scope, *key),
            ).rowcount
            text = json.dumps(self._stored(result))
            self._put("trials", checker_hash, scope, device, *key, result.status, text)
            if cleared or result.status == Status.WRONG:
                self._revise()

    def findings(self, checker_hash: str) -> list[Finding]:
        rows = self._rows("trials", "judge = ? AND status = 'wrong'", checker_hash)
        return [Finding((row[3], row[4]), row[1], x.detail) for row, x in self._results(rows, 6)]

    def wrong_libraries(self, checker_hashes: Iterable[str]) -> dict[str, str]:
        """Map each library found wrong under these checker hashes to a problem that it failed."""
        found: list[tuple[str, str]] = []
        for checker_hash in checker_hashes:
            screens = self._rows(
                "screens INDEXED BY wrong", "status = 'wrong' AND judge = ?", checker_hash
            )
            found += [(row[1], row[3]) for row, _ in self._results(screens, 5)]
            found += [(finding.key[0], finding.scope) for finding in self.findings(checker_hash)]
        return dict(sorted(found, reverse=True))

    def revision(self) -> int:
        """A counter that rises whenever CSVs written earlier may have become stale."""
        with self._lock:
            return int(self._database.execute("SELECT number FROM revision").fetchone()[0])

    def _revise(self) -> None:
        self._database.execute("UPDATE revision SET number = number + 1")


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open and migrate the journal. The caller must hold the build folder's lock."""
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            # An exclusive WAL needs no shared memory, so it works on network file systems too.
            for pragma in (
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                "synchronous = NORMAL",
            ):
                database.execute(f"PRAGMA {pragma}")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > JOURNAL_FORMAT:
                raise BuildError(f"{path} is from a newer Gemmery; upgrade, or use another build=")
            for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
                database.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
            yield Journal(database)
    except sqlite3.OperationalError as error:
        raise BuildError(f"{path}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise BuildError(f"{path} is damaged ({error}); move it away to measure afresh") from None
