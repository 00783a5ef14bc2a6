"""A draw is a race: the argmax of a row plus Gumbel noise follows the row's softmax, and cannot fail."""

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float32]
Dice = NDArray[np.uint32]  # One for each token. The higher it is, the greater the noise.


def roll(generator: np.random.BitGenerator, width: int) -> Dice:
    return generator.random_raw((width + 1) // 2).view(np.uint32)[:width]


def gumbel(dice: Dice) -> NDArray[np.float64]:
    return -np.log(-np.log((dice + 0.5) / 2**32))
