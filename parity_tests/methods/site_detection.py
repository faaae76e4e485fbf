"""Detection of the sites at which a port mixes samples, independent of how the mixing is implemented.

A site maps X to M X, where M acts along the batch axis. Each tensor of a forward pass is therefore fitted, by least
squares on a subset of its columns, to the recent tensors of the same size. With more columns than samples, only a
true M X has a zero residual. An M X that another kind of operation consumes, such as a layer or a residual addition,
is a site's output. The others are partial sums.
"""

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_tests.backends.records import MixingSite
from parity_tests.comparison.codes import Cause
from parity_tests.comparison.messages import Text
from parity_tests.comparison.tolerances import FLOAT64_EPS
from parity_tests.methods.recovery import InvalidMixingMatrixError, MixingDraws, recover_mixing

_FIT_RTOL = 1e-7  # a smaller relative residual is rounding error
_MAX_MAGNITUDE = 1e100  # uninitialised memory from `empty_like` can contain values that would overflow the fit
_MAX_CANDIDATES = 128  # a site that fills its output sample by sample creates one tensor per sample


@dataclass(eq=False)
class _InputCandidate:
    """A tensor X that may be a site's input. `rows` has its sampled columns, scaled to a maximum magnitude of 1."""

    creation_index: int
    sample_size: int
    preceding_layer: str | None
    column_scales: np.ndarray
    rows: np.ndarray
    pseudoinverse: np.ndarray
    condition_number: float

    def fit_site(self, rows: np.ndarray) -> MixingSite | None:
        """Return the site with the matrix M if `rows` is M X within rounding error, and otherwise None."""
        scaled_rows = rows * self.column_scales
        matrix = scaled_rows @ self.pseudoinverse
        residual = abs(scaled_rows - matrix @ self.rows).max()
        if residual > _FIT_RTOL * abs(scaled_rows).max():
            return None
        tolerance = 16 * self.condition_number * max(residual, FLOAT64_EPS)
        return MixingSite(self.sample_size, self.preceding_layer, matrix=matrix, tolerance=tolerance)


_Origin = tuple[_InputCandidate, MixingSite | None]


class SiteFinder:
    """Observes every tensor that one forward pass of the port creates, and collects the sites."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.candidate_count = 0
        self.candidates_by_size: dict[int, deque[_InputCandidate]] = defaultdict(lambda: deque(maxlen=_MAX_CANDIDATES))
        # id(tensor) -> (weak reference to the tensor, its X, its site). The site is None if the tensor is X itself.
        self.origins: dict[int, tuple[Any, _InputCandidate, MixingSite | None]] = {}
        self.sites: dict[int, MixingSite] = {}

    def record_tensor(self, operands: Sequence[Any], tensor: Any, x: np.ndarray, layer: str | None) -> None:
        """Record that `tensor`, whose values are `x`, was computed from `operands` inside `layer`."""
        operand_origins = self._get_origins(operands)
        self.origins.pop(id(tensor), None)
        sample_size = x.size // self.batch_size
        is_fittable = x.ndim > 1 and len(x) == self.batch_size and sample_size > self.batch_size + 1
        rows = x[_select_columns(x.shape[1:], 128 + 4 * self.batch_size)] if is_fittable else None
        if rows is not None and (abs(rows) < _MAX_MAGNITUDE).all() and rows.any():
            if self._fit_to_candidates(tensor, rows, sample_size, operand_origins):
                return
            self._add_candidate(tensor, rows, sample_size, layer)
        if x.size >= self.batch_size and x.ndim and (is_fittable or layer):
            self._mark_consumed(operand_origins, layer)

    def collect_sites(self, outputs: Iterable[Any]) -> list[MixingSite]:
        """Return the detected sites, including those that produce one of the model's `outputs`."""
        self._mark_consumed(self._get_origins(outputs), None)
        return list(self.sites.values())

    def _get_origins(self, tensors: Iterable[Any]) -> list[_Origin]:
        origins = []
        for tensor in tensors:
            entry = self.origins.get(id(tensor))
            if entry and entry[0]() is tensor:  # the id of a freed tensor can be reused
                origins.append(entry[1:])
        return origins

    def _fit_to_candidates(
        self, tensor: Any, rows: np.ndarray, sample_size: int, operand_origins: list[_Origin]
    ) -> bool:
        """Return whether `tensor` is M X for a candidate X, and record it if so."""
        ancestors = [candidate for candidate, _ in operand_origins if candidate.sample_size == sample_size]
        ancestors.sort(key=lambda candidate: candidate.creation_index)
        for candidate in (*ancestors, *self.candidates_by_size[sample_size]):
            site = candidate.fit_site(rows)
            if site is None:
                continue
            factor = _fit_scale_factor(site, np.eye(self.batch_size))
            if factor is None:
                # Scaling or reshaping a site's output does not change its draws, so the operand's site is kept.
                source, source_site = operand_origins[0] if len(operand_origins) == 1 else (None, None)
                if source is candidate and source_site and _fit_scale_factor(site, source_site.matrix) is not None:
                    site = source_site
                self.origins[id(tensor)] = weakref.ref(tensor), candidate, site
            elif abs(factor - 1) <= site.tolerance:
                self.origins[id(tensor)] = weakref.ref(tensor), candidate, None
            else:
                self._add_candidate(tensor, rows, sample_size, candidate.preceding_layer)
            return True
        return False

    def _mark_consumed(self, origins: Iterable[_Origin], layer: str | None) -> None:
        for _, site in origins:
            if site:
                site.before = site.before or (layer if layer != site.after else None)
                self.sites[id(site)] = site

    def _add_candidate(self, tensor: Any, rows: np.ndarray, sample_size: int, preceding_layer: str | None) -> None:
        """Register `tensor` as a possible site input, unless it is too ill-conditioned or sparse to fit against."""
        column_max = abs(rows).max(axis=0)
        column_scales = 1 / np.where(column_max > 1 / _MAX_MAGNITUDE, column_max, 1)
        scaled_rows = rows * column_scales
        u, singular_values, vh = np.linalg.svd(scaled_rows, full_matrices=False)
        if singular_values[-1] > 1e-5 * singular_values[0] and np.count_nonzero(column_max) > self.batch_size + 1:
            self.candidate_count += 1
            candidate = _InputCandidate(
                self.candidate_count,
                sample_size,
                preceding_layer,
                column_scales,
                scaled_rows,
                pseudoinverse=vh.T / singular_values @ u.T,
                condition_number=singular_values[0] / singular_values[-1],
            )
            self.candidates_by_size[sample_size].appendleft(candidate)
            self.origins[id(tensor)] = weakref.ref(tensor), candidate, None


@functools.cache
def _select_columns(shape: tuple[int, ...], count: int) -> tuple[Any, ...]:
    """Return an index that selects the same `count` random elements from each sample of `shape`."""
    size = int(np.prod(shape))
    return slice(None), *np.unravel_index(np.random.default_rng(0).choice(size, min(size, count), False), shape)


def _fit_scale_factor(site: MixingSite, other: Any) -> float | None:
    """Return c if the site's matrix is c times `other`, and otherwise None."""
    assert site.matrix is not None
    factor = float(np.vdot(site.matrix, other) / np.vdot(other, other))
    return factor if abs(site.matrix - factor * other).max() <= site.tolerance else None


def _has_cross_sample_terms(site: MixingSite) -> bool:
    """Return whether the site's matrix has a nonzero off-diagonal entry."""
    assert site.matrix is not None
    return bool(abs(site.matrix - np.diag(site.matrix.diagonal())).max() > site.tolerance)


@dataclass
class SiteMatch:
    """The result of matching the sites of one pass of the port to the reference's, keyed by reference site index."""

    mixings: dict[int, MixingDraws] = field(default_factory=dict)
    malformed: dict[int, Text] = field(default_factory=dict)  # the values are the causes
    unreadable: set[int] = field(default_factory=set)  # only a part of the site's sum exists as a tensor
    extra: list[MixingSite] = field(default_factory=list)  # the port's sites that the reference does not have

    def get_site_draws(self, site_count: int, batch_size: int) -> list[tuple[np.ndarray, ...]]:
        """Return (a, b, perm) for each site. An unmatched site gets the draws of the identity."""
        identity_draws = (np.zeros(batch_size), np.zeros(batch_size), np.arange(batch_size))
        return [self.mixings.get(index, identity_draws)[:3] for index in range(site_count)]


def match_sites(reference_sites: Sequence[MixingSite], port_sites: Sequence[MixingSite]) -> SiteMatch:
    """Match the port's sites to the reference's by size and adjacent layers, and recover the draws of each."""
    unmatched = sorted(port_sites, key=lambda site: not _has_cross_sample_terms(site))
    matched: dict[int, MixingSite] = {}
    for has_same_neighbours in (
        lambda reference, port: (reference.after, reference.before) == (port.after, port.before),
        lambda reference, port: reference.after is not None and reference.after == port.after,
        lambda reference, port: reference.before is not None and reference.before == port.before,
    ):
        for index, site in enumerate(reference_sites):
            same_size = (candidate for candidate in unmatched if candidate.size == site.size)
            match = next((candidate for candidate in same_size if has_same_neighbours(site, candidate)), None)
            if index not in matched and match is not None:
                matched[index] = match
                unmatched = [candidate for candidate in unmatched if candidate is not match]
    site_match = SiteMatch(extra=[site for site in unmatched if _has_cross_sample_terms(site)])
    for index, site in matched.items():
        assert site.matrix is not None
        is_integral = abs(site.matrix - site.matrix.round()).max() <= site.tolerance
        if _has_cross_sample_terms(site) and is_integral:  # only X[perm] was fitted
            site_match.malformed[index] = Cause.SITE_DRAWS_VARY_WITHIN_SAMPLE
        elif np.median(abs(site.matrix.diagonal())) < 0.3:
            site_match.unreadable.add(index)
        else:
            try:
                site_match.mixings[index] = recover_mixing(site.matrix, site.tolerance)
            except InvalidMixingMatrixError as error:
                site_match.malformed[index] = error.cause
    return site_match
