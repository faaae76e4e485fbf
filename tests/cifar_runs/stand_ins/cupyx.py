"""The parts of cupyx that Chainer imports."""

import sys
from unittest.mock import Mock

import numpy as np
from cupy._arrays import wrap_numpy_function

rsqrt = wrap_numpy_function(lambda x, dtype=None: 1 / np.sqrt(x, dtype=dtype))

# Chainer 7.8.1 imports these, and our models never use them.
scipy = sys.modules["cupyx.scipy"] = Mock()
sys.modules |= {"cupyx.scipy.linalg": scipy.linalg, "cupyx.scipy.special": scipy.special}
