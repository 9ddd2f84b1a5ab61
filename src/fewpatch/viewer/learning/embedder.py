"""Embedding the pool in the background, in the order that the user needs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fewpatch.console import log
from fewpatch.errors import FewpatchError, InputError
from fewpatch.inference.features import Extracted, stream_features
from fewpatch.inference.projection import FeatureSet, Projection, ProjectionSettings
from fewpatch.model.encoder import Encoder
from fewpatch.patches.patchset import PatchSet, Read, Rows
from fewpatch.retrieval.pool import SAMPLE_PATCHES, sample_pool
from fewpatch.viewer.learning.given_model import GivenModel

URGENT_ROWS = 256  # embedded before looking again for newer labels


class _Stopped(Exception):
    pass


class Embedder:
    """Fills `embeddings` (pool, dimensions) for the `ready` rows, and shows their features to any `given` model.

    Features are many times wider than embeddings, so they stay in the cache on disk. After a sample that gives the
    projection come the rows that `urgent` names, then the slide whose index in `owners` is `focus`, then the rest.
    It waits while `go` is cleared, for work that the user is looking at.
    """

    def __init__(
        self,
        encoder: Encoder,
        pool: PatchSet,
        owners: Rows,
        settings: ProjectionSettings,
        given: GivenModel | None,
        device: str,
        urgent: Callable[[], Rows],
    ) -> None:
        self.encoder, self.device, self.focus = encoder, device, int(owners[0])
        self.projection: Projection | None = None
        self.sample: FeatureSet | None = None
        self.embeddings = np.zeros((len(pool), 0), np.float32)
        self.go = threading.Event()
        self.go.set()
        self.ready, self.problem = np.zeros(len(pool), bool), ""
        self._pool, self._owners, self._settings, self._given, self._urgent = pool, owners, settings, given, urgent
        self._wanted, self._asked, self._read = np.ones(len(pool), bool), np.zeros(len(pool), bool), 0
        self._watched = replace(pool, reader=self._reader)
        self._stop, self._news = threading.Event(), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="fewpatch-embedder", daemon=True)

    def start(self) -> None:
        """Begin, in a thread."""
        self._thread.start()

    def stop(self) -> None:
        """Stop, and wait for the thread."""
        self._stop.set()
        self.go.set()
        self._thread.join()

    @property
    def running(self) -> bool:
        """Whether more may yet be embedded."""
        return self._thread.is_alive()

    @property
    def prepared(self) -> float:
        """About how much is done, from 0 to 1, of the work that comes before the first embedding."""
        sample = min(len(self._pool), SAMPLE_PATCHES)
        views = min(self._settings.view_budget, sample * self._settings.views)
        return 1.0 if self.projection else min(self._read / (sample + views), 0.99)

    def is_done(self, rows: slice | Rows) -> bool:
        """Whether each of these rows is embedded, or never will be."""
        return not self._wanted[rows].any()

    def wait_for(self, rows: Rows, timeout_s: float) -> bool:
        """Put these rows first, and say whether they became ready in time."""
        self._asked[rows] = True
        with self._news:
            self._news.wait_for(lambda: self.is_done(rows), timeout_s)
        return bool(self.ready[rows].all())

    def _reader(self, numbers: Rows) -> Read:
        # All long work reads pixels, which makes this the one place to count it, hold it and stop it.
        self.go.wait()
        if self._stop.is_set():
            raise _Stopped
        self._read += len(numbers)
        return self._pool.reader(numbers)

    def _run(self) -> None:
        try:
            with suppress(_Stopped):
                self.sample = sample_pool(self.encoder, self._watched, self._settings, self.device)
                projection = self.sample.fit_projection()
                self.embeddings = np.zeros((len(self._pool), projection.matrix.shape[1]), np.float32)
                self.projection = projection
                rows = self._pool.table.index.get_indexer(self.sample.patches.table.index)
                self._keep(projection, Extracted(rows, self.sample.features, np.ones(len(rows), bool)))
                self._embed_all(projection)
        except Exception as error:  # labelling goes on, so the page must say why the overlay does not
            self._report(error)
        finally:
            with self._news:
                self._wanted[:] = False
                self._news.notify_all()

    def _report(self, error: Exception) -> None:
        known = isinstance(error, FewpatchError)
        self.problem = str(error) if known else f"Embedding stopped ({error}). Labels are still being saved."
        log.warning(self.problem, exc_info=None if known else error)

    def _embed_all(self, projection: Projection) -> None:
        one_by_one = False  # starting a stream is slow, so one serves all slides unless a slide turns out damaged
        while self._wanted.any():
            rows, focus = np.flatnonzero(self._wanted), self.focus
            rows = rows[np.argsort(self._owners[rows] != focus, kind="stable")]
            if one_by_one:
                rows = rows[self._owners[rows] == self._owners[rows[0]]]
            try:
                if not one_by_one:
                    self._embed_urgent(projection)
                for _ in self._stream(projection, rows[self._wanted[rows]]):
                    if not one_by_one:
                        self._embed_urgent(projection)
                    if self.focus != focus and self._wanted[self._owners == self.focus].any():
                        break
            except InputError as error:
                if one_by_one:
                    self._wanted[rows] = False
                    self._report(error)
                one_by_one = True

    def _embed_urgent(self, projection: Projection) -> None:
        while True:
            rows = np.concatenate([np.flatnonzero(self._asked), self._urgent()])
            rows = rows[self._wanted[rows]]
            if not len(rows):
                return
            list(self._stream(projection, np.unique(rows[:URGENT_ROWS])))

    def _stream(self, projection: Projection, rows: Rows) -> Iterator[None]:
        for some in stream_features(self.encoder, self._watched.take(rows), self.device):
            if self._stop.is_set():
                raise _Stopped
            self._keep(projection, some._replace(rows=rows[some.rows]))
            yield

    def _keep(self, projection: Projection, some: Extracted) -> None:
        rows, features, valid = some
        self.embeddings[rows] = projection(features)
        if self._given:
            self._given.keep(rows, features, projection)
        with self._news:
            self.ready[rows], self._wanted[rows] = valid, False
            self._news.notify_all()
