"""Copying of feature maps (N, H, W, C) to and from the panel buffers, fused with all elementwise operations."""

from typing import Any, NamedTuple

from cifar_runs.fused.kernels.vectors import (
    LANES,
    broadcast_scalar,
    jit_subroutine,
    load_masked,
    load_vector,
    select_less_equal,
    store_masked,
    store_vector,
)


class Activation(NamedTuple):
    """gain * max(lower_bound, (x - mean) * scale * noise + shift). The gradient treats `noise` as 1, as in NCMN-0."""

    affine: Any  # (3, C): the mean, the scale and the shift
    noise: Any  # (N, C), or (1, C) to broadcast over the batch
    gain: Any  # (N, C) or (1, C)
    lower_bound: float  # 0 for a ReLU, or -inf
    rectifies_shortcut: bool  # whether a ReLU applies to the residual or, in the backward pass, to the addend


class Mixing(NamedTuple):
    """h + a h + b h[permutation], with one entry per sample. Empty arrays disable mixing."""

    a: Any
    b: Any
    permutation: Any


class Band(NamedTuple):
    """A range of consecutive rows of one image, and its location in a buffer, where each pixel is one buffer row."""

    sample: int
    top: int  # the index of the first image row
    height: int  # in image rows
    buffer_start: int  # the buffer row of the first pixel
    buffer_pitch: int  # the number of buffer rows between vertically adjacent pixels


@jit_subroutine
def _load_coefficients(activation: Activation, sample: int, channel: int) -> tuple[Any, Any, Any, Any]:
    affine = activation.affine
    noise = activation.noise
    gain = activation.gain
    return (
        load_masked(affine, (0, channel)),
        load_masked(affine, (1, channel)) * load_masked(noise, (min(sample, len(noise) - 1), channel)),
        load_masked(affine, (2, channel)),
        load_masked(gain, (min(sample, len(gain) - 1), channel)),
    )


@jit_subroutine
def _compute_pixel_activation(x: Any, coefficients: tuple[Any, Any, Any, Any], lower_bound: Any) -> Any:
    mean, scale, shift, gain = coefficients
    z = (x - mean) * scale + shift
    return gain * select_less_equal(z, lower_bound, lower_bound, z)


@jit_subroutine
def _load_mixing(like: Any, mixing: Mixing, sample: int) -> tuple[int, Any, Any]:
    """Return the index of `sample`'s partner, and its a and b as vectors in the dtype of `like`."""
    if len(mixing.permutation):
        return (
            mixing.permutation[sample],
            broadcast_scalar(like, mixing.a[sample]),
            broadcast_scalar(like, mixing.b[sample]),
        )
    return sample, broadcast_scalar(like, 0), broadcast_scalar(like, 0)


@jit_subroutine
def read_input(x: Any, band: Band, activation: Activation, mixing: Mixing, buffer: Any) -> None:
    """Fill `buffer` with a band of `x`, after applying `activation` and then `mixing`."""
    sample, has_mixing = band.sample, len(mixing.permutation) > 0
    partner, a, b = _load_mixing(x, mixing, sample)
    lower_bound = broadcast_scalar(x, activation.lower_bound)
    for row_offset in range(band.height):
        buffer_row = band.buffer_start + row_offset * band.buffer_pitch
        image_row = band.top + row_offset
        for panel in range(len(buffer)):
            channel = panel * LANES
            coefficients = _load_coefficients(activation, sample, channel)
            partner_coefficients = _load_coefficients(activation, partner, channel)
            for column in range(x.shape[2]):
                h = _compute_pixel_activation(
                    load_masked(x, (sample, image_row, column, channel)), coefficients, lower_bound
                )
                if has_mixing:
                    partner_pixel = (partner, image_row, column, channel)
                    h = (
                        h
                        + a * h
                        + b
                        * _compute_pixel_activation(load_masked(x, partner_pixel), partner_coefficients, lower_bound)
                    )
                store_vector(buffer, (panel, (buffer_row + column) * LANES), h)


@jit_subroutine
def read_output_gradient(dy: Any, band: Band, mixing: Mixing, buffer: Any) -> None:
    """Fill `buffer` with a band of `dy`, after applying `mixing`."""
    sample, has_mixing = band.sample, len(mixing.permutation) > 0
    partner, a, b = _load_mixing(dy, mixing, sample)
    for row_offset in range(band.height):
        buffer_row = band.buffer_start + row_offset * band.buffer_pitch
        image_row = band.top + row_offset
        for panel in range(len(buffer)):
            for column in range(dy.shape[2]):
                g = load_masked(dy, (sample, image_row, column, panel * LANES))
                if has_mixing:
                    g = g + a * g + b * load_masked(dy, (partner, image_row, column, panel * LANES))
                store_vector(buffer, (panel, (buffer_row + column) * LANES), g)


@jit_subroutine
def _add_to_sums(sums: Any, sample: int, image_row: int, channel: int, first_sum: Any, second_sum: Any) -> None:
    """Add one image row's partial sums; row 0 initialises them. Summing by rows limits the rounding error."""
    if image_row > 0:
        first_sum += load_vector(sums, (sample, 0, channel))
        second_sum += load_vector(sums, (sample, 1, channel))
    store_vector(sums, (sample, 0, channel), first_sum)
    store_vector(sums, (sample, 1, channel), second_sum)


@jit_subroutine
def _load_output(buffer: Any, buffer_row: int, residual: Any, has_relu: bool, pixel: tuple[int, int, int, int]) -> Any:
    channel = pixel[3]
    value = load_vector(buffer, (channel // LANES, buffer_row * LANES))
    if channel < residual.shape[3]:
        shortcut, zero = load_masked(residual, pixel), broadcast_scalar(residual, 0)
        return value + (select_less_equal(shortcut, zero, zero, shortcut) if has_relu else shortcut)
    return value


@jit_subroutine
def write_output(buffer: Any, band: Band, residual: Any, has_relu: bool, y: Any, sums: Any) -> None:
    """Write y = buffer + residual, or + relu(residual) if `has_relu`, and accumulate `sums` for the next BatchNorm.

    An empty `residual` is not added, and an empty `y` is not written. The sums are Σ(y - p), Σ(y - p)² and the pivot
    p, which is the mean of image row 0. Without the pivot, a large mean would cause catastrophic cancellation.
    """
    sample, width, zero = band.sample, y.shape[2], broadcast_scalar(y, 0)
    for row_offset in range(band.height):
        buffer_row = band.buffer_start + row_offset * band.buffer_pitch
        image_row = band.top + row_offset
        for panel in range(len(buffer)):
            channel = panel * LANES
            if image_row == 0:
                total = zero
                for column in range(width):
                    total += _load_output(
                        buffer, buffer_row + column, residual, has_relu, (sample, image_row, column, channel)
                    )
                store_vector(sums, (sample, 2, channel), total * broadcast_scalar(y, 1 / width))
            pivot = load_vector(sums, (sample, 2, channel))
            total = zero
            square_sum = zero
            for column in range(width):
                pixel = (sample, image_row, column, channel)
                value = _load_output(buffer, buffer_row + column, residual, has_relu, pixel)
                if len(y):
                    store_masked(y, pixel, value)
                total += value - pivot
                square_sum += (value - pivot) * (value - pivot)
            _add_to_sums(sums, sample, image_row, channel, total, square_sum)


@jit_subroutine
def write_input_gradient(
    buffer: Any, band: Band, x: Any, activation: Activation, dx_addend: Any, dx: Any, sums: Any
) -> None:
    """Backpropagate `buffer` through the gain and the ReLU, which gives dz, and reset `buffer` to zero.

    Writes dx = dz * scale + dx_addend, where an empty `dx_addend` counts as 0, and accumulates the image's Σ dz and
    Σ dz (x - mean) in `sums`. With `activation.rectifies_shortcut`, the ReLU masks the addend too.
    """
    sample = band.sample
    zero = broadcast_scalar(x, 0)
    lower_bound = broadcast_scalar(x, activation.lower_bound)
    for row_offset in range(band.height):
        buffer_row = band.buffer_start + row_offset * band.buffer_pitch
        image_row = band.top + row_offset
        for panel in range(len(buffer)):
            channel = panel * LANES
            mean, noisy_scale, shift, gain = _load_coefficients(activation, sample, channel)
            scale = load_masked(activation.affine, (1, channel))
            dz_sum = zero
            centred_sum = zero
            for column in range(x.shape[2]):
                pixel = (sample, image_row, column, channel)
                buffer_index = (panel, (buffer_row + column) * LANES)
                centred = load_masked(x, pixel) - mean
                z = centred * noisy_scale + shift
                dz = select_less_equal(z, lower_bound, zero, gain * load_vector(buffer, buffer_index))
                store_vector(buffer, buffer_index, zero)
                addend = load_masked(dx_addend, pixel) if len(dx_addend) else zero
                if activation.rectifies_shortcut:
                    addend = select_less_equal(z, zero, zero, addend)
                store_masked(dx, pixel, dz * scale + addend)
                dz_sum += dz
                centred_sum += dz * centred
            _add_to_sums(sums, sample, image_row, channel, dz_sum, centred_sum)


@jit_subroutine
def add_affine_gradient(x: Any, sample: int, affine: Any, dx: Any) -> None:
    """Add (x - mean) * slope + offset to `dx` for one image. The rows of `affine` are mean, slope and offset."""
    for image_row in range(x.shape[1]):
        for channel in range(0, x.shape[3], LANES):
            mean, slope = load_masked(affine, (0, channel)), load_masked(affine, (1, channel))
            offset = load_masked(affine, (2, channel))
            for column in range(x.shape[2]):
                pixel = (sample, image_row, column, channel)
                store_masked(dx, pixel, load_masked(dx, pixel) + ((load_masked(x, pixel) - mean) * slope + offset))
