"""The devices that the engine's behavioural tests run on."""

import numpy as np


class Cpu:
    name = "cpu"
    layer_device = "cpu"
    simulated = False

    def put(self, array):
        """An array on the device with the values and strides of a NumPy one."""
        return array

    def get(self, array):
        return np.asarray(array)


DEVICES = [Cpu()]
