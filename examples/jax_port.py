"""MixFeat in JAX, and its NumPy adapter: `mixfeat verify layer examples/jax_port.py:adapter`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def mixfeat(key, x, sigma=0.2, train=True):
    if not train:
        return x
    r_key, theta_key, perm_key = jax.random.split(key, 3)
    draw_shape = (len(x),) + (1,) * (x.ndim - 1)
    r = sigma * jax.random.normal(r_key, draw_shape)
    theta = jax.random.uniform(theta_key, draw_shape, minval=-jnp.pi, maxval=jnp.pi)
    return x + r * (jnp.cos(theta) * x + jnp.sin(theta) * jax.random.permutation(perm_key, x))


@partial(jax.jit, static_argnames="train")
def compute_output_and_gradient(seed, x, gy, sigma, train):
    y, pullback = jax.vjp(lambda x: mixfeat(jax.random.key(seed), x, sigma, train), x)
    return y, pullback(gy)[0]


def adapter(x, sigma, train, seed):
    """Return the output and its backward function, both on NumPy arrays. `seed` differs at each call."""
    y, _ = compute_output_and_gradient(seed, x, x, sigma, train)
    return np.asarray(y), lambda gy: np.asarray(compute_output_and_gradient(seed, x, gy, sigma, train)[1])
