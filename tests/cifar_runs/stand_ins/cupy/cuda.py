"""A fake of cupy.cuda with a single device."""

import contextlib
from types import SimpleNamespace


class Device(contextlib.nullcontext):
    def __init__(self, device=None):
        super().__init__(self)
        self.id = int(device or 0)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def use(self):
        pass


Event = Stream = cublas = None
nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
runtime = SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda device: {"name": b"stand-in"})


def get_device_id():
    return 0


device = SimpleNamespace(get_device_id=get_device_id)
