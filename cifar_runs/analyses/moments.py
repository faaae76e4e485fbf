"""Running sums over a layer's feature maps, for its channel correlation and signal-to-noise ratio."""

from typing import Any

import numpy as np


class Moments:
    """First and second moments of the channels, summed over images and positions."""

    def __init__(self, map_size: int) -> None:
        self.map_size = map_size
        self.count = 0
        self.sums: Any = 0.0
        self.products: Any = 0.0
        self.noise: Any = 0.0

    def add_batch(self, feature_maps: np.ndarray, noise_variance: np.ndarray | None = None) -> None:
        rows = np.moveaxis(feature_maps, 1, -1).reshape(-1, feature_maps.shape[1]).astype(np.float64)
        self.count += len(rows)
        self.sums += rows.sum(0)
        self.products += rows.T @ rows
        if noise_variance is not None:
            self.noise += noise_variance.astype(np.float64)

    @property
    def covariance(self) -> np.ndarray:
        mean = self.sums / self.count
        return self.products / self.count - np.outer(mean, mean)

    def compute_correlation(self) -> float | None:
        """Return the mean absolute correlation between pairs of different channels, ignoring constant channels."""
        variance = np.diag(self.covariance)
        is_valid = variance > 1e-12 * np.diag(self.products) / self.count
        if is_valid.sum() < 2:
            return None
        std = np.sqrt(variance[is_valid])
        matrix = self.covariance[np.ix_(is_valid, is_valid)] / np.outer(std, std)
        return float(abs(matrix[~np.eye(len(matrix), dtype=bool)]).mean())

    def compute_snr(self) -> float | None:
        """Return the signal-to-noise ratio of the NCMN poster's eq. 5, averaged over the channels."""
        is_valid = self.noise > 0
        return (
            float((np.diag(self.covariance)[is_valid] / (self.noise[is_valid] / self.count)).mean())
            if is_valid.any()
            else None
        )
