"""A stand-in for a GPU, which computes on the CPU but keeps torch's rules about devices.

It refuses what a GPU refuses, and counts operations and the waits that they would cause.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda:0")
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique"}
_MIXING = {"copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def _tensors(values):
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list):
        for value in values:
            yield from _tensors(value)


def _on_gpu(tensor):
    return getattr(tensor, "on_pretend_gpu", False)


def _placed(values, on_gpu):
    for tensor in _tensors(values):
        tensor.on_pretend_gpu = on_gpu
    return values


def _is_gpu(place):
    return _on_gpu(place) if isinstance(place, Tensor) else torch.device(place).type == "cuda"


class PretendGpu(TorchFunctionMode):
    operations = waits = 0

    def refuse(self, message):
        raise RuntimeError(message)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            if not _on_gpu(args[0]):
                return function(*args)
            return GPU if function.__self__ is Tensor.device else _placed(function(*args), True)
        if name == "__set__":
            if function.__self__ is Tensor.data:
                _placed(args[0], _on_gpu(args[1]))
            return function(*args)
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], "cpu")
        inputs = list(_tensors([args, list(kwargs.values())]))
        on_gpu = any(map(_on_gpu, inputs))
        if kwargs.get("device") is not None:
            wanted, kwargs["device"] = _is_gpu(kwargs["device"]), "cpu"
            made = function(*args, **kwargs)
            self.operations += wanted
            self.waits += wanted != on_gpu and name in ("tensor", "as_tensor")
            aliased = wanted != on_gpu and name == "as_tensor"
            return _placed(made.clone() if aliased else made, wanted)
        if not on_gpu:
            return function(*args, **kwargs)
        if name in _MIXING:
            return _placed(function(*args, **kwargs), _on_gpu(args[0]))
        if name == "grad":
            found = function(*args, **kwargs)
            return tuple(map(_placed, found, map(_on_gpu, _tensors(args[1]))))
        self._check(name, args, inputs)
        made = function(*args, **kwargs)
        self.operations += isinstance(made, Tensor)
        listed = name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor)
        return made if listed else _placed(made, True)

    def _check(self, name, args, inputs):
        self.waits += name in _WAITS
        if name in ("numpy", "__array__"):
            self.refuse("A tensor on the GPU cannot become a NumPy array.")
        if name in ("__getitem__", "__setitem__"):
            indices = list(_tensors(args[1]))
            self.waits += any(index.dtype == torch.bool or not _on_gpu(index) for index in indices)
            if not any(index.ndim for index in indices):
                return
            inputs = [args[0], *_tensors(args[2:])]
        if any(tensor.ndim and not _on_gpu(tensor) for tensor in inputs):
            self.refuse(f"{name} was given tensors on the GPU and on the CPU.")

    def _moved(self, tensor, *args, device=None, dtype=None, **options):
        for given in args:
            if isinstance(given, Tensor):
                device, dtype = given, given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, torch.device | str):
                device = given
        wanted = _on_gpu(tensor) if device is None else _is_gpu(device)
        crosses = wanted != _on_gpu(tensor)
        self.waits += crosses and not options.get("non_blocking")
        options["copy"] = options.get("copy") or crosses
        return _placed(tensor.to(dtype or tensor.dtype, **options), wanted)
